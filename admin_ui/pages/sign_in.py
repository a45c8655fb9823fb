"""Signing in with a password or a link, and signing out."""

import re

from msgspec.structs import replace

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.forms.fields import Choice, Email, Password
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.paths import PREFIX
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.users import passwords, repository, service, sessions
from saltgate.billing.users.oidc.domains import is_any_confirmed
from saltgate.billing.users.schemas import UserAccount

_OWN_PAGE = re.compile(rf"{PREFIX}((?:/[\w/-]*)?(\?[\w%&=+.~-]*)?)", re.ASCII)
_EMAIL = Email("email", "Email", required=True, attributes={"autocomplete": "username"})
_IS_CURRENT = {"autocomplete": "current-password"}
_IS_NEW = {"autocomplete": "new-password"}
_LENGTH_HINT = f"At least {passwords.SHORTEST} characters."

NEW_PASSWORD = [
    Password("password", "New password", _LENGTH_HINT, required=True, attributes=_IS_NEW),
    Password("again", "New password, again", required=True, attributes=_IS_NEW),
]


@form_view("/sign-in", None)
async def sign_in(visit: Visit) -> Page:
    onward = onward_of(visit)
    if visit.signed_in and visit.posted is None:
        return visit.go(onward)
    async with visit.read() as tx:
        pending = await repository.find_pending_sign_in(tx, visit.browser.secret)
        offers_provider = bool(visit.gateway.public_url) and await is_any_confirmed(tx)
    if pending and visit.posted is None and "again" not in visit.query:
        return visit.go("/sign-in/code", next=visit.query.get("next"))
    password = Password("password", "Password", required=True, attributes=_IS_CURRENT)
    form = Form("Sign in", [_EMAIL, password], submit="Sign in")

    async def act() -> Page:
        email, client = form.values["email"], visit.browser.client
        opened = await sessions.accounts_opened_by(
            visit.gateway.database, email, form.values["password"], client
        )
        chosen = [one for one in opened if one.user.id == (visit.posted or {}).get("account")] or opened
        if len(chosen) > 1:
            intro = "This password opens several accounts. Choose one, and enter the password again."
            fields = [_EMAIL, await _choice_among(visit, chosen), password]
            again = Form("Sign in", fields, submit="Sign in", intro=intro, initial={"email": email})
            return visit.show("sign_in.html", form=again)
        async with visit.gateway.database.write() as tx:
            signed_in = await sessions.start_session(tx, chosen[0], client)
        visit.browser.keep(signed_in)
        return visit.go(onward)

    return await visit.submit(form, act, "sign_in.html", offers_provider=offers_provider)


def own_page(url: str) -> str:
    """The path and query of one of the console's pages. Any other URL gives its first."""
    return wanted[1] if (wanted := _OWN_PAGE.fullmatch(url)) else "/"


def onward_of(visit: Visit) -> str:
    return own_page(visit.query.get("next", ""))


async def _choice_among(visit: Visit, accounts: list[UserAccount]) -> Choice:
    options = {
        user.id: (await visit.tenant(user.tenant_id)).name if user.tenant_id else "The operator's console"
        for user in (one.user for one in accounts)
    }
    return Choice("account", "Account", options=options, required=True)


@form_view("/join/{token}", None)
async def join(visit: Visit, token: str) -> Page:
    async with visit.read() as tx:
        user = await repository.user_with_link(tx, token)
        account = await service.account_of(tx, user)
    if user.email is None:
        intro = "You will be the owner of this installation, and can then invite others."
        form = Form("Set up Saltgate", [_EMAIL, *NEW_PASSWORD], submit="Create the owner", intro=intro)
    else:
        intro = f"For {account}."
        form = Form("Choose a password", NEW_PASSWORD, submit="Set password and sign in", intro=intro)

    async def act() -> Page:
        email = user.email or form.values["email"]
        password_hash = await new_password_hash(visit, form, email)
        async with visit.gateway.database.write(replace(user, email=email.lower()).actor) as tx:
            joined = UserAccount(await service.use_link(tx, token, email, password_hash), password_hash)
            signed_in = await sessions.start_session(tx, joined, visit.browser.client, "link")
        visit.browser.keep(signed_in)
        return visit.go("/")

    return await visit.submit(form, act, "sign_in.html")


@view("/sign-out", EVERYONE, "POST")
async def sign_out(visit: Visit) -> Page:
    assert visit.signed_in
    async with visit.change() as tx:
        await repository.end_sessions(tx, visit.user.id, visit.signed_in.session.id)
    return visit.go("/sign-in", "You are signed out.")


async def new_password_hash(visit: Visit, form: Form, email: str) -> str:
    if form.values["password"] != form.values["again"]:
        raise InvalidInputError("The two passwords differ.", param="again")
    async with visit.read() as tx:
        others = [one.password_hash for one in await repository.accounts_of(tx, email)]
    return await passwords.hash_password(form.values["password"], others)
