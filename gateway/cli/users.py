from typing import Any, get_args

import click

from admin_ui.paths import join_url
from billing.accounts.repository import tenant_id_of
from billing.errors import NotFoundError
from billing.store.transaction import Transaction
from billing.users import repository, service
from billing.users.schemas import Link, NewUser, Role, User
from gateway.cli.jobs import database_job, database_report
from gateway.cli.options import from_options
from gateway.cli.upstreams import checked_http_url

_tenant = click.option("--tenant", help="An id or a name, for a user of its portal.")
_server_url = click.option(
    "--server-url",
    default="http://127.0.0.1:8000",
    show_default=True,
    callback=lambda _context, _option, url: checked_http_url(url, "--server-url").rstrip("/"),
    help="Where the user reaches the server.",
)


@click.group()
def users() -> None:
    """Manage who signs in to the console."""


@users.command("invite")
@click.argument("email")
@click.option("--role", type=click.Choice(get_args(Role)), required=True)
@_tenant
@_server_url
@database_job
async def invite(tx: Transaction, tenant: str | None, server_url: str, **options: str) -> dict[str, Any]:
    """Make a link with which a new user chooses a password."""
    new = from_options(NewUser, options, tenant_id=await tenant_id_of(tx, tenant) if tenant else None)
    return _shown(await service.invite_user(tx, new), server_url)


@users.command("link")
@click.argument("email")
@_server_url
@database_job
async def link(tx: Transaction, email: str, server_url: str) -> dict[str, Any]:
    """Make a new link for a user who has lost the password."""
    return _shown(await service.renew_link(tx, await _id_of(tx, email)), server_url)


@users.command("list")
@_tenant
@database_report
async def list_users(tx: Transaction, tenant: str | None) -> list[User]:
    """List the operator's users, or one tenant's."""
    return await repository.list_users(tx, await tenant_id_of(tx, tenant) if tenant else None)


@users.command("remove")
@click.argument("email")
@database_job
async def remove(tx: Transaction, email: str) -> User:
    """Remove a user, and end its sessions."""
    return await service.remove_user(tx, await _id_of(tx, email))


async def _id_of(tx: Transaction, email: str) -> str:
    if user := await repository.find_user(tx, email):
        return user.id
    raise NotFoundError(f"There is no user with the address {email!r}.")


def _shown(link: Link, server_url: str) -> dict[str, Any]:
    return {"user": link.user, "link": join_url(server_url, link)}
