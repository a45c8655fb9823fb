"""The operator's users, and each tenant's."""

from typing import Any

from saltgate.admin_ui.access import EVERYONE, OPERATOR_OWNERS, OPERATORS, OWNERS
from saltgate.admin_ui.forms.fields import Choice, Email
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.paths import join_url
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.users import repository, service
from saltgate.billing.users.schemas import ROLE_NAMES, NewUser, PasswordLink, User, UserChange

_OPERATOR_ROLES = (
    "All may read. Billing may also change tenants' terms, prices and invoices. Owners may do all."
)
_TENANT_ROLES = (
    "Owners manage keys, users and the cache. Billing may top up and set alerts. All may read its data."
)


@view("/users", OPERATORS)
async def list_operators(visit: Visit) -> Page:
    async with visit.read() as tx:
        users = await repository.list_users(tx, None)
        return visit.show("users.html", tenant=None, users=users, roles=_OPERATOR_ROLES)


@view("/tenants/{tenant_id}/users", EVERYONE)
async def list_tenant_users(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant, users = await get_tenant(tx, tenant_id), await repository.list_users(tx, tenant_id)
    return visit.show("users.html", tenant=tenant, users=users, roles=_TENANT_ROLES)


@form_view("/users/invite", OPERATOR_OWNERS)
async def invite_operator(visit: Visit) -> Page:
    return await _invite(visit, "Invite an operator", None)


@form_view("/tenants/{tenant_id}/users/invite", OWNERS)
async def invite_tenant_user(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    return await _invite(visit, f"Invite a user to {tenant.name}", tenant.id)


@form_view("/users/{user_id}/role", OWNERS)
async def change_role(visit: Visit, user_id: str) -> Page:
    user, account = await _user(visit, user_id)
    intro = f"This is {account}."
    form = _form(user.tenant_id, f"Role of {user.email}", [_role(user.tenant_id)], intro=intro, initial=user)

    def done(change: UserChange) -> str:
        if change.user.role == user.role:
            return "Nothing was changed."
        return f"{user.email} now has the role {ROLE_NAMES[change.user.role]}.{_ended_links(change)}"

    return await visit.save(form, lambda tx: service.set_role(tx, user.id, form.values["role"]), done)


@form_view("/users/{user_id}/link", OWNERS)
async def renew_link(visit: Visit, user_id: str) -> Page:
    user, account = await _user(visit, user_id)
    intro = f"Whoever has the link can choose a new password for {account}. Any earlier link stops working."
    form = _form(user.tenant_id, f"New link for {user.email}", submit=_link_button(visit), intro=intro)
    return await visit.save(
        form, lambda tx: service.renew_link(tx, user.id), lambda link: _show_link(visit, form, link)
    )


@form_view("/users/{user_id}/sign-out", OWNERS)
async def sign_out_user(visit: Visit, user_id: str) -> Page:
    user, account = await _user(visit, user_id)
    intro = f"This ends all sessions of {account}. The password stays."
    form = _form(user.tenant_id, f"Sign out {user.email}", submit="Sign out everywhere", intro=intro)
    return await visit.save(
        form, lambda tx: service.sign_out_everywhere(tx, user.id), f"{user.email} is signed out everywhere."
    )


@form_view("/users/{user_id}/remove", OWNERS)
async def remove_user(visit: Visit, user_id: str) -> Page:
    user, account = await _user(visit, user_id)
    intro = f"This removes {account}. The user is signed out at once. API keys go on working."
    form = _form(user.tenant_id, f"Remove {user.email}", submit="Remove user", intro=intro, is_dangerous=True)
    return await visit.save(
        form,
        lambda tx: service.remove_user(tx, user.id),
        lambda change: f"{user.email} is removed.{_ended_links(change)}",
    )


def _ended_links(change: UserChange) -> str:
    return change.ended_links and f" The links for {change.ended_links} have ended, so make new ones."


async def _invite(visit: Visit, title: str, tenant_id: str | None) -> Page:
    form = _form(
        tenant_id,
        title,
        [Email("email", "Email", required=True, is_wide=True), _role(tenant_id)],
        submit=_link_button(visit),
        intro="The user is mailed a link, with which to choose a password."
        if visit.gateway.billing_jobs.sends_mail
        else "You get a link to pass on, since this server sends no mail.",
        initial={"role": "read_only"},
    )
    return await visit.save(
        form,
        lambda tx: service.invite_user(tx, form.new(NewUser, tenant_id=tenant_id)),
        lambda link: _show_link(visit, form, link),
    )


async def _user(visit: Visit, user_id: str) -> tuple[User, str]:
    """The user, and its account in words."""
    async with visit.read() as tx:
        user = await repository.get_user(tx, user_id, tenant_id=visit.own_tenant_id)
        return user, await service.account_of(tx, user)


def _form(tenant_id: str | None, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/tenants/{tenant_id}/users" if tenant_id else "/users", **options)


def _role(tenant_id: str | None) -> Choice:
    hint = _TENANT_ROLES if tenant_id else _OPERATOR_ROLES
    return Choice("role", "Role", hint, options=ROLE_NAMES, required=True, is_wide=True)


def _link_button(visit: Visit) -> str:
    return "Mail a link" if visit.gateway.billing_jobs.sends_mail else "Make a link"


def _show_link(visit: Visit, form: Form, link: PasswordLink) -> Page | str:
    life = f"It works once, for {service.LINK_LIFE.days} days."
    if link.token is None:
        return f"A link is on its way to {link.user.email}. {life}"
    advice = (
        "A mail is on its way. If that fails, pass this on privately."
        if link.is_mailed
        else "Pass it on privately now."
    )
    return visit.show(
        "secret.html",
        form=form,
        title=f"Link for {link.user.email}",
        about=f"It is for {link.account}.",
        secret=join_url(visit.browser.origin, link),
        advice=f"{advice} {life}",
    )
