from functools import partial

import click

from billing.accounts import repository, service
from billing.accounts.schemas import ApiKey, IssuedKey, NewKey, NewTenant, Tenant
from billing.ledger.schemas import LedgerEntry, NewCredit
from billing.ledger.service import add_credit
from billing.store.transaction import Transaction
from gateway.cli.jobs import database_job, every_page, tenant_id_of
from gateway.cli.settings import given_admin_key
from gateway.validation import validated


@click.group()
def tenants() -> None:
    """Manage tenants. TENANT is an id or a name."""


@tenants.command("create")
@click.argument("name")
@click.option("--currency", help="An ISO 4217 code.  [default: USD]")
@database_job
async def create_tenant(tx: Transaction, name: str, currency: str | None) -> Tenant:
    """Add a tenant."""
    return await service.create_tenant(tx, validated(NewTenant, {"name": name, "currency": currency}))


@tenants.command("list")
@database_job
async def list_tenants(tx: Transaction) -> list[Tenant]:
    """List the tenants with their balances."""
    return await every_page(partial(repository.list_tenants, tx))


@tenants.command("credit")
@click.argument("tenant")
@click.argument("amount")
@click.option("--reference", required=True, help="Such as a payment's id. Each is credited only once.")
@database_job
async def credit_tenant(tx: Transaction, tenant: str, amount: str, reference: str) -> LedgerEntry:
    """Add to a tenant's balance."""
    credit = validated(NewCredit, {"amount": amount, "reference": reference})
    return await add_credit(tx, await tenant_id_of(tx, tenant), credit)


@click.group()
def keys() -> None:
    """Manage tenants' API keys. TENANT is an id or a name."""


@keys.command("create")
@click.argument("tenant")
@click.option("--name", help="To tell the key from the tenant's others.")
@database_job
async def create_key(tx: Transaction, tenant: str, name: str | None) -> IssuedKey:
    """Make a key. Its secret is shown only this once."""
    return await service.issue_key(tx, await tenant_id_of(tx, tenant), validated(NewKey, {"name": name}))


@keys.command("list")
@click.argument("tenant")
@database_job
async def list_keys(tx: Transaction, tenant: str) -> list[ApiKey]:
    """List a tenant's keys."""
    return await every_page(partial(repository.list_keys, tx, await tenant_id_of(tx, tenant)))


@keys.command("revoke")
@click.argument("key_id")
@database_job
async def revoke_key(tx: Transaction, key_id: str) -> ApiKey:
    """Revoke a key. A running server refuses it within a second."""
    return await service.revoke_key(tx, key_id)


@click.group("admin-key")
def admin_key() -> None:
    """Manage the operator's key."""


@admin_key.command("replace")
@database_job
async def replace_admin_key(tx: Transaction) -> dict[str, str]:
    """Make a new admin key, and stop the old one."""
    if given_admin_key():
        raise click.ClickException(
            "the admin key is set by SALTGATE_ADMIN_KEY or saltgate.toml; change it there and restart"
        )
    if await repository.admin_key_hash(tx) is None:
        raise click.ClickException(
            "this database has no admin key; give the server's --data-dir or --database-url"
        )
    return {"secret": await service.replace_admin_key(tx)}
