"""The operator's side of sign-up: what is on offer, and who waits for approval."""

from typing import cast, get_args

from msgspec.structs import asdict

from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATORS
from saltgate.admin_ui.forms.fields import Choice, Count, Money, Paragraph
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY, distinct_labels
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.plans import all_plans, get_plan
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.sign_up import approval
from saltgate.billing.sign_up.repository import get_application, list_applications
from saltgate.billing.sign_up.schemas import (
    MOST_PLANS,
    Decided,
    Refusal,
    SignUpSettings,
    SignUpSettingsChange,
)
from saltgate.billing.sign_up.settings import get_sign_up_settings, plans_on_offer, update_sign_up_settings

_SPARE_CHOICES = 3


@view("/sign-ups", OPERATORS)
async def show_sign_ups(visit: Visit) -> Page:
    status = cast(Decided, visit.chosen("status", get_args(Decided)) or "waiting")
    async with visit.read() as tx:
        settings = await get_sign_up_settings(tx)
        return visit.show(
            "sign_ups.html",
            status=status,
            page=await list_applications(tx, visit.page_request, status),
            settings=settings,
            offered=await plans_on_offer(tx, settings),
            plan_names={plan.id: plan.name for plan in await all_plans(tx)},
        )


@form_view("/sign-ups/settings", OPERATOR_BILLING)
async def edit_sign_up_settings(visit: Visit) -> Page:
    async with visit.read() as tx:
        settings, plans = await get_sign_up_settings(tx), await all_plans(tx)
    names = {plan.id: plan.name for plan in plans if not plan.archived or plan.id in settings.plan_ids}
    count = min(len(names), len(settings.plan_ids) + _SPARE_CHOICES, MOST_PLANS)
    choices = [
        Choice(f"plan_ids.{place}", f"Plan {place + 1}", options=distinct_labels(names), blank="None")
        for place in range(count)
    ]
    form = Form(
        "What new tenants get",
        [
            CURRENCY,
            Money("trial_credit", "Trial credit", "Once for each mailbox. Empty is none."),
            Count("trial_days", "The trial ends after", required=True, unit="days"),
            *(["Plans on offer"] if choices else []),
            *choices,
        ],
        back="/sign-ups",
        intro="Each is prepaid, and picks one of the plans on offer. With none, it pays for its usage alone.",
        initial=asdict(settings) | {"plan_ids": {str(at): one for at, one in enumerate(settings.plan_ids)}},
    )

    async def save(tx: Transaction) -> SignUpSettings:
        has_changed = any(form.typed[one.name] != form.shown[one.name] for one in choices)
        picked = {"plan_ids": [form.values[one.name] for one in choices if form.values[one.name]]}
        return await update_sign_up_settings(
            tx, form.change(SignUpSettingsChange, **(picked if has_changed else {}))
        )

    def outcome(saved: SignUpSettings) -> str:
        if not saved.trial_credit:
            return ""
        trial = money_text(saved.trial_credit, saved.currency)
        return f"Each mailbox that signs up gets {trial} of free credit, for {saved.trial_days} days."

    return await visit.save(form, save, lambda _: form.saved("what new tenants get"), confirm=outcome)


@form_view("/sign-ups/{sign_up_id}/approve", OPERATOR_BILLING)
async def approve(visit: Visit, sign_up_id: str) -> Page:
    async with visit.read() as tx:
        asked, settings = await get_application(tx, sign_up_id), await get_sign_up_settings(tx)
        plan = f" on the plan {(await get_plan(tx, asked.plan_id)).name}" if asked.plan_id else ""
    intro = f"{asked.email} is mailed a link that opens the prepaid tenant {asked.name}{plan}."
    if settings.trial_credit:
        trial = money_text(settings.trial_credit, settings.currency)
        intro += f" It gets {trial} of trial credit, unless that mailbox has had a trial."
    return await visit.save(
        Form(f"Approve {asked.name}", submit="Approve", back="/sign-ups", intro=intro),
        lambda tx: approval.approve(tx, asked.id),
        f"Approved {asked.name}. The link for {asked.email} works for {approval.APPROVED_DAYS} days.",
    )


@form_view("/sign-ups/{sign_up_id}/decline", OPERATOR_BILLING)
async def decline(visit: Visit, sign_up_id: str) -> Page:
    async with visit.read() as tx:
        asked = await get_application(tx, sign_up_id)
    form = Form(
        f"Decline {asked.name}",
        [Paragraph("reason", "Reason", "Optional. It goes into the mail.", is_wide=True)],
        submit="Decline",
        back="/sign-ups",
        intro=f"{asked.email} is told by mail. For {approval.KEPT_DAYS} days you can still approve it.",
        is_dangerous=True,
    )
    return await visit.save(
        form,
        lambda tx: approval.decline(tx, asked.id, form.new(Refusal)),
        f"Declined {asked.name}, of {asked.email}.",
    )
