"""The pages on which a stranger gets an account."""

from collections.abc import Sequence

from saltgate.admin_ui.forms.fields import Choice, Email, Field, Paragraph
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import distinct_labels
from saltgate.admin_ui.pages.sign_in import NEW_PASSWORD, new_password_hash
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.accounts.plans import Plan
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.operations.sign_up import open_account
from saltgate.billing.sign_up import approval, verification
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.billing.sign_up.schemas import Application, SignUp
from saltgate.billing.sign_up.settings import get_sign_up_settings, plans_to_pick_from
from saltgate.billing.users import sessions
from saltgate.billing.users.repository import accounts_of

_ACTOR = "sign-up"
_NAME = Field(
    "name",
    "Company or project",
    "It goes on your invoices.",
    required=True,
    attributes={"autocomplete": "organization"},
)


@form_view("/sign-up", None)
async def sign_up(visit: Visit) -> Page:
    config = _config(visit)
    intro = "We send you a link, to confirm that the address is yours."
    intro += " Each account then needs our approval." * (config.mode == "approval")
    email = Email("email", "Email", required=True, attributes={"autocomplete": "email"})
    form = Form("Sign up", [email], submit="Send the link", intro=intro)

    async def act() -> Page:
        async with visit.gateway.database.write(_ACTOR) as tx:
            asked = await verification.request_link(
                tx, config, form.values["email"], visit.browser.client.network
            )
        message = f"A link is on its way to {asked.email}. It works for {verification.LINK_HOURS} hours."
        return visit.show("sign_up_step.html", title="Check your mail", message=message)

    async with visit.read() as tx:
        settings = await get_sign_up_settings(tx)
    return await visit.submit(form, act, "sign_up.html", settings=settings, plans=[], has_account=False)


@form_view("/sign-up/{token}", None)
async def follow_link(visit: Visit, token: str) -> Page:
    config = _config(visit)
    async with visit.read() as tx:
        asked = await verification.sign_up_with_link(tx, token)
        plans = await plans_to_pick_from(tx)
        has_account = bool(await accounts_of(tx, asked.email))  # only the address's reader gets this far
    if any(plan.id == asked.plan_id for plan in plans):
        plans = []
    show = _apply if verification.needs_approval(config, asked) else _open
    return await show(visit, token, asked, plans, has_account)


async def _apply(visit: Visit, token: str, asked: SignUp, plans: list[Plan], has_account: bool) -> Page:
    fields = [_NAME, *_plan_choice(plans), Paragraph("purpose", "What will you use it for?", "Optional.")]
    form = Form("Ask for an account", fields, submit="Send the request", intro=f"For {asked.email}.")

    async def act() -> Page:
        async with visit.gateway.database.write(_ACTOR) as tx:
            await approval.apply(tx, visit.gateway.sign_up, token, form.new(Application))
        message = f"The answer will come by mail, to {asked.email}."
        return visit.show("sign_up_step.html", title="Your request is sent", message=message)

    return await visit.submit(form, act, "sign_up.html", settings=None, plans=plans, has_account=has_account)


async def _open(visit: Visit, token: str, asked: SignUp, plans: list[Plan], has_account: bool) -> Page:
    fields = [*([] if asked.name else [_NAME]), *_plan_choice(plans), *NEW_PASSWORD]
    intro = f"For {asked.email}, as the owner of {asked.name}." if asked.name else f"For {asked.email}."
    form = Form("Open your account", fields, submit="Open the account", intro=intro)

    async def act() -> Page:
        password_hash = await new_password_hash(visit, form, asked.email)
        del form.values["password"], form.values["again"]
        given = form.new(Application, **({"name": asked.name} if asked.name else {}))
        async with visit.gateway.change(_ACTOR) as tx:
            opened = await open_account(tx, visit.gateway.sign_up, token, given, password_hash)
            settings = await get_sign_up_settings(tx)
            signed_in = await sessions.start_session(tx, opened.owner, visit.browser.client, "link")
        visit.browser.keep(signed_in)
        return visit.show("welcome.html", opened=opened, settings=settings)

    return await visit.submit(form, act, "sign_up.html", settings=None, plans=plans, has_account=has_account)


def _config(visit: Visit) -> SignUpConfig:
    if not visit.gateway.sign_up.is_on:
        raise NotFoundError("This server takes no sign-ups. Ask its operator for an account.")
    return visit.gateway.sign_up


def _plan_choice(plans: Sequence[Plan]) -> list[Choice]:
    """Even a single plan is sent back, so that nobody gets one that has since taken its place."""
    labels = distinct_labels({plan.id: plan.name for plan in plans})
    options = {plan.id: labels[plan.id] for plan in plans}
    return [Choice("plan_id", "Plan", options=options, required=True)] if plans else []
