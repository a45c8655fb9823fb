"""The pages for a forgotten password."""

from saltgate.admin_ui.forms.fields import Email
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.pages import sign_in
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.users import resets
from saltgate.billing.users.service import account_of


@form_view("/forgot-password", None)
async def forgot_password(visit: Visit) -> Page:
    email = Email("email", "Email", required=True, attributes={"autocomplete": "username"})
    intro = "You get a link by mail, with which to choose a new one."
    form = Form("Forgot your password?", [email], submit="Mail me a link", intro=intro)

    async def act() -> Page:
        async with visit.gateway.database.write() as tx:
            await resets.request_reset(tx, form.values["email"], visit.browser.client.network)
        return visit.go(
            "/sign-in", "If that address has a password here, a link is on its way. It works for an hour."
        )

    return await visit.submit(form, act, "sign_in.html")


@form_view("/reset/{token}", None)
async def reset_password(visit: Visit, token: str) -> Page:
    async with visit.read() as tx:
        user = await resets.user_to_reset(tx, token)
        intro = f"For {await account_of(tx, user)}. All its browsers will be signed out."
    form = Form("Choose a new password", sign_in.NEW_PASSWORD, submit="Set password", intro=intro)

    async def act() -> Page:
        password_hash = await sign_in.new_password_hash(visit, form, user.email or "")
        async with visit.gateway.database.write(user.actor) as tx:
            await resets.reset_password(tx, token, password_hash)
        return visit.go("/sign-in", "Your password is changed. Sign in with the new one.")

    return await visit.submit(form, act, "sign_in.html")
