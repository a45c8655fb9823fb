"""The operator's users, and each tenant's."""

from typing import Any

from admin_ui.access import EVERYONE, OPERATOR_OWNERS, OPERATORS, OWNERS, ROLE_NAMES
from admin_ui.forms.fields import Choice, Email
from admin_ui.forms.form import Form
from admin_ui.paths import join_url
from admin_ui.views import form_view, view
from admin_ui.visit import Page, Visit
from billing.accounts.repository import get_tenant
from billing.users import repository, service
from billing.users.schemas import Link, NewUser, User

_OPERATOR_ROLES = (
    "All may read. Billing may also change tenants' terms, prices and invoices. Owners may do all."
)
_TENANT_ROLES = (
    "Owners manage keys, users and the cache. Billing may top up. All may read the tenant's own data."
)


@view("/users", OPERATORS)
async def list_operators(visit: Visit) -> Page:
    async with visit.read() as tx:
        return visit.show(
            "users.html", tenant=None, users=await repository.list_users(tx, None), roles=_OPERATOR_ROLES
        )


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
    async with visit.read() as tx:
        tenant = await get_tenant(tx, tenant_id)
    return await _invite(visit, f"Invite a user to {tenant.name}", tenant.id)


@form_view("/users/{user_id}/role", OWNERS)
async def change_role(visit: Visit, user_id: str) -> Page:
    user = await _user(visit, user_id)
    form = _form(visit, user.tenant_id, f"Role of {user.email}", [_role(user.tenant_id)], initial=user)
    return await visit.save(
        form, lambda tx: service.set_role(tx, user.id, form.values["role"]), "Role saved."
    )


@form_view("/users/{user_id}/link", OWNERS)
async def renew_link(visit: Visit, user_id: str) -> Page:
    user = await _user(visit, user_id)
    intro = "Whoever has the link can choose a new password for this user. Any earlier link stops working."
    form = _form(visit, user.tenant_id, f"New link for {user.email}", submit="Make a link", intro=intro)
    return await visit.save(
        form, lambda tx: service.renew_link(tx, user.id), lambda link: _show_link(visit, form, link)
    )


@form_view("/users/{user_id}/sign-out", OWNERS)
async def sign_out_user(visit: Visit, user_id: str) -> Page:
    user = await _user(visit, user_id)
    intro = "All of this user's sessions end now. The password stays."
    form = _form(visit, user.tenant_id, f"Sign out {user.email}", submit="Sign out everywhere", intro=intro)
    return await visit.save(
        form, lambda tx: service.sign_out_everywhere(tx, user.id), "Signed out everywhere."
    )


@form_view("/users/{user_id}/remove", OWNERS)
async def remove_user(visit: Visit, user_id: str) -> Page:
    user = await _user(visit, user_id)
    intro = "The user is signed out at once, and links that it made end. Its API keys go on working."
    form = _form(
        visit, user.tenant_id, f"Remove {user.email}", submit="Remove user", intro=intro, is_dangerous=True
    )
    return await visit.save(form, lambda tx: service.remove_user(tx, user.id), "User removed.")


async def _invite(visit: Visit, title: str, tenant_id: str | None) -> Page:
    form = _form(
        visit,
        tenant_id,
        title,
        [Email("email", "Email", required=True, is_wide=True), _role(tenant_id)],
        submit="Make a link",
        intro="You get a link to pass on. Saltgate sends no email.",
        initial={"role": "read_only"},
    )
    return await visit.save(
        form,
        lambda tx: service.invite_user(tx, form.new(NewUser, tenant_id=tenant_id)),
        lambda link: _show_link(visit, form, link),
    )


async def _user(visit: Visit, user_id: str) -> User:
    async with visit.read() as tx:
        return await repository.get_user(tx, user_id, tenant_id=visit.own_tenant_id)


def _form(visit: Visit, tenant_id: str | None, *arguments: Any, **options: Any) -> Form:
    back, section = (
        (f"/tenants/{tenant_id}/users", visit.section_of("users")) if tenant_id else ("/users", "users")
    )
    return Form(*arguments, back=back, section=section, **options)


def _role(tenant_id: str | None) -> Choice:
    hint = _TENANT_ROLES if tenant_id else _OPERATOR_ROLES
    return Choice("role", "Role", hint, options=ROLE_NAMES, required=True, is_wide=True)


def _show_link(visit: Visit, form: Form, link: Link) -> Page:
    return visit.show(
        "secret.html",
        form=form,
        title=f"Link for {link.user.email}",
        secret=join_url(visit.browser.origin, link),
        advice=f"Pass it on privately now. It works once, for {service.LINK_LIFE.days} days.",
    )
