"""The user's own password and sessions."""

from contextlib import suppress
from datetime import timedelta

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.forms.fields import Password
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.pages.sign_in import NEW_PASSWORD, new_password_hash
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.users import codes, repository, rules, service, sessions
from saltgate.billing.users.schemas import UserAccount

CURRENT_PASSWORD = Password(
    "current",
    "Current password",
    required=True,
    is_wide=True,
    attributes={"autocomplete": "current-password"},
)


@view("/account", EVERYONE)
async def show_account(visit: Visit) -> Page:
    user = visit.user
    async with visit.read() as tx:
        has_password = any(
            one.user.id == user.id for one in await repository.accounts_of(tx, user.email or "")
        )
        return visit.show(
            "account.html",
            sessions=await repository.list_sessions(tx, user.id),
            use_minutes=sessions.USE_PRECISION // timedelta(minutes=1),
            uses_password=has_password and not await rules.are_passwords_off(tx, user.tenant_id),
            authenticator=await codes.find_authenticator(tx, user.id),
            recovery_codes_left=await codes.recovery_codes_left(tx, user.id),
        )


@view("/account/sessions/{session_id}/end", EVERYONE, "POST")
async def end_session(visit: Visit, session_id: str) -> Page:
    async with visit.change() as tx:
        ended = await repository.end_sessions(tx, visit.user.id, session_id)
    return visit.go("/account", "That browser is signed out." if ended else "That session had ended already.")


@view("/account/sessions/end-others", EVERYONE, "POST")
async def end_other_sessions(visit: Visit) -> Page:
    assert visit.signed_in
    async with visit.change() as tx:
        await repository.end_other_sessions(tx, visit.signed_in.session)
    return visit.go("/account", "Your other browsers are signed out.")


@form_view("/account/password", EVERYONE)
async def change_password(visit: Visit) -> Page:
    intro = "Your other browsers will be signed out."
    form = Form("Change password", [CURRENT_PASSWORD, *NEW_PASSWORD], back="/account", intro=intro)

    async def act() -> Page:
        user = visit.user
        await check_password(visit, form.values["current"])
        password_hash = await new_password_hash(visit, form, user.email or "")
        async with visit.change() as tx:
            await lock_installation(tx)  # before the user's row, as a sign-in takes them
            await service.set_password(tx, user, password_hash)
            signed_in = await sessions.start_session(
                tx, UserAccount(user, password_hash), visit.browser.client
            )
        visit.browser.keep(signed_in)
        return visit.go("/account", "Your password is changed, and your other browsers are signed out.")

    return await visit.submit(form, act)


async def check_password(visit: Visit, password: str) -> None:
    """Check what was typed into `CURRENT_PASSWORD`, within the limits on guessing."""
    database, email, opened = visit.gateway.database, visit.user.email or "", []
    with suppress(InvalidInputError):
        opened = await sessions.accounts_opened_by(database, email, password, visit.browser.client)
    if not any(one.user.id == visit.user.id for one in opened):
        raise InvalidInputError("This is not your password.", param="current")
