from typing import Any

import click

from saltgate.admin_ui.paths import join_url
from saltgate.billing.core.errors import ConflictError, NotFoundError
from saltgate.billing.core.store.installation import public_url
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.users import codes, repository, service
from saltgate.billing.users.schemas import NewUser, PasswordLink, Role, User
from saltgate.gateway.cli.jobs import database_job, database_report
from saltgate.gateway.cli.options import from_options
from saltgate.gateway.cli.settings import choice_of

_LOCAL_URL = "http://127.0.0.1:8000"

_tenant = click.option("--tenant", help="An id or a name, for a user of its portal.")
_server_url = click.option(
    "--server-url",
    show_default=f"the server's --public-url, or else {_LOCAL_URL}",
    callback=lambda _context, _option, url: url and checked_http_url(url, "--server-url"),
    help="Where the user reaches the server.",
)


@click.group()
def users() -> None:
    """Manage who signs in to the console."""


@users.command("invite")
@click.argument("email")
@click.option("--role", type=choice_of(Role), required=True)
@_tenant
@_server_url
@database_job
async def invite(tx: Transaction, server_url: str | None, **options: str | None) -> dict[str, Any]:
    """Make a link with which a new user chooses a password. It is mailed too, if the server sends mail."""
    return await _shown(tx, await service.invite_user(tx, from_options(NewUser, options)), server_url)


@users.command("link")
@click.argument("email")
@_tenant
@_server_url
@database_job
async def link(tx: Transaction, email: str, tenant_id: str | None, server_url: str | None) -> dict[str, Any]:
    """Make a new link for a user who has lost the password."""
    return await _shown(tx, await service.renew_link(tx, await _id_of(tx, email, tenant_id)), server_url)


@users.command("list")
@_tenant
@database_report
async def list_users(tx: Transaction, tenant_id: str | None) -> list[User]:
    """List the operator's users, or one tenant's."""
    return await repository.list_users(tx, tenant_id)


@users.command("role")
@click.argument("email")
@click.argument("role", type=choice_of(Role))
@_tenant
@database_job
async def change_role(tx: Transaction, email: str, role: Role, tenant_id: str | None) -> User:
    """Give a user another role, and end the links that it made."""
    return (await service.set_role(tx, await _id_of(tx, email, tenant_id), role)).user


@users.command("remove")
@click.argument("email")
@_tenant
@database_job
async def remove(tx: Transaction, email: str, tenant_id: str | None) -> User:
    """Remove a user, and end its sessions and the links that it made."""
    return (await service.remove_user(tx, await _id_of(tx, email, tenant_id))).user


@users.command("reset-codes")
@click.argument("email")
@_tenant
@database_job
async def reset_codes(tx: Transaction, email: str, tenant_id: str | None) -> User:
    """Take away the one-time codes of a user who has lost them, and end its sessions."""
    return await codes.reset_codes(tx, await _id_of(tx, email, tenant_id))


async def _id_of(tx: Transaction, email: str, tenant_id: str | None) -> str:
    """The tenant's user with this address. Without a tenant, the operator's, or else the only one."""
    found = await repository.users_with_email(tx, email)
    match [one for one in found if one.tenant_id == tenant_id] or ([] if tenant_id else found):
        case [user]:
            return user.id
        case []:
            message = f"There is no user with the address {email!r}{' there' if tenant_id else ''}."
            raise NotFoundError(message)
    tenants = ", ".join(str(one.tenant_id) for one in found)
    raise ConflictError(f"{email} is a user of several tenants; give --tenant with one of {tenants}.")


async def _shown(tx: Transaction, link: PasswordLink, server_url: str | None) -> dict[str, Any]:
    url = join_url(server_url or await public_url(tx) or _LOCAL_URL, link)
    return {"user": link.user, "for": link.account, "link": url, "is_mailed": link.is_mailed}
