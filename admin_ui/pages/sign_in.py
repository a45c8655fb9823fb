import re

from admin_ui.access import EVERYONE, ROLE_NAMES
from admin_ui.forms.fields import Email, Password
from admin_ui.forms.form import Form
from admin_ui.paths import PREFIX
from admin_ui.views import form_view, view
from admin_ui.visit import Page, Visit
from billing.errors import InvalidInputError
from billing.users import passwords, repository, service, sessions
from billing.users.throttle import forgive_attempts

_OWN_PAGE = re.compile(rf"{PREFIX}(/[\w/-]*(\?[\w%&=+.~-]*)?)", re.ASCII)
_EMAIL = Email("email", "Email", required=True, attributes={"autocomplete": "username"})
_IS_NEW = {"autocomplete": "new-password"}

NEW_PASSWORD = [
    Password(
        "password",
        "New password",
        f"At least {passwords.SHORTEST} characters.",
        required=True,
        attributes=_IS_NEW,
    ),
    Password("again", "New password, again", required=True, attributes=_IS_NEW),
]


@form_view("/sign-in", None)
async def sign_in(visit: Visit) -> Page:
    wanted = _OWN_PAGE.fullmatch(visit.query.get("next", ""))
    onward = wanted[1] if wanted else "/"
    if visit.signed_in and visit.posted is None:
        return visit.go(onward)
    password = Password(
        "password", "Password", required=True, attributes={"autocomplete": "current-password"}
    )
    form = Form("Sign in", [_EMAIL, password], submit="Sign in")

    async def act() -> Page:
        email, password = form.values["email"], form.values["password"]
        visit.browser.keep_secret(
            await sessions.sign_in(visit.gateway.database, email, password, visit.browser.client)
        )
        return visit.go(onward)

    return await visit.submit(form, act, "sign_in.html")


@form_view("/join/{token}", None)
async def join(visit: Visit, token: str) -> Page:
    async with visit.read() as tx:
        user = await repository.user_with_link(tx, token)
    if user.email is None:
        intro = "You will be the owner of this installation, and can then invite others."
        form = Form("Set up Saltgate", [_EMAIL, *NEW_PASSWORD], submit="Create the owner", intro=intro)
    else:
        intro = f"For {user.email}, with the role {ROLE_NAMES[user.role]}."
        form = Form("Choose a password", NEW_PASSWORD, submit="Set password and sign in", intro=intro)

    async def act() -> Page:
        password_hash, email = await new_password_hash(form), user.email or form.values["email"]
        async with visit.gateway.database.write(f"user:{email.lower()}") as tx:
            joined = await service.use_link(tx, token, email, password_hash)
            await forgive_attempts(tx, email, visit.browser.client.address)
            secret = await sessions.start_session(tx, joined, visit.browser.client)
        visit.browser.keep_secret(secret)
        return visit.go("/")

    return await visit.submit(form, act, "sign_in.html")


@view("/sign-out", EVERYONE, "POST")
async def sign_out(visit: Visit) -> Page:
    assert visit.signed_in
    async with visit.change() as tx:
        await repository.end_sessions(tx, visit.user.id, visit.signed_in.session.id)
    return visit.go("/sign-in", "You are signed out.")


async def new_password_hash(form: Form) -> str:
    if form.values["password"] != form.values["again"]:
        raise InvalidInputError("The two passwords differ.", param="again")
    return await passwords.hash_password(form.values["password"])
