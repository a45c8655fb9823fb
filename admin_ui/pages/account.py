"""The user's own password and sessions."""

from admin_ui.access import EVERYONE
from admin_ui.forms.fields import Password
from admin_ui.forms.form import Form
from admin_ui.pages.sign_in import NEW_PASSWORD, new_password_hash
from admin_ui.views import form_view, view
from admin_ui.visit import Page, Visit
from billing.errors import InvalidInputError
from billing.users import repository, service, sessions


@view("/account", EVERYONE)
async def show_account(visit: Visit) -> Page:
    async with visit.read() as tx:
        return visit.show("account.html", sessions=await repository.list_sessions(tx, visit.user.id))


@view("/account/sessions/{session_id}/end", EVERYONE, "POST")
async def end_session(visit: Visit, session_id: str) -> Page:
    async with visit.change() as tx:
        await repository.end_sessions(tx, visit.user.id, session_id)
    return visit.go("/account", "That browser is signed out.")


@form_view("/account/password", EVERYONE)
async def change_password(visit: Visit) -> Page:
    current = Password(
        "current",
        "Current password",
        required=True,
        is_wide=True,
        attributes={"autocomplete": "current-password"},
    )
    form = Form(
        "Change password",
        [current, *NEW_PASSWORD],
        back="/account",
        intro="Your other browsers will be signed out.",
    )

    async def act() -> Page:
        user, client = visit.user, visit.browser.client
        try:
            await sessions.check_password(
                visit.gateway.database, user.email or "", form.values["current"], client
            )
        except InvalidInputError:
            raise InvalidInputError("This is not your password.", param="current") from None
        password_hash = await new_password_hash(form)
        async with visit.change() as tx:
            await service.set_password(tx, user, password_hash)
            secret = await sessions.start_session(tx, user, client)
        visit.browser.keep_secret(secret)
        return visit.go("/account", "Your password is changed.")

    return await visit.submit(form, act)
