from functools import partial
from typing import get_args

import click

from billing.accounts import repository
from billing.accounts import tenants as service
from billing.accounts.schemas import Billing, NewTenant, Tenant, TenantChange
from billing.ledger.schemas import LedgerEntry, NewCredit
from billing.ledger.service import add_credit
from billing.store.transaction import Transaction
from gateway.cli.jobs import database_job, every_page, tenant_id_of
from gateway.cli.limits import from_options, limit_options
from gateway.validation import validated

_billing = click.option("--billing", type=click.Choice(get_args(Billing)), help="A new tenant is postpaid.")
_credit_limit = click.option("--credit-limit", metavar="AMOUNT|none", help="The most that it may owe.")
_cache_tokens = click.option(
    "--cache-tokens", metavar="N|none", help="Leased tokens. With none, a share of each model's pool."
)


@click.group()
def tenants() -> None:
    """Manage tenants. TENANT is an id or a name."""


@tenants.command("create")
@click.argument("name")
@click.option("--currency", help="An ISO 4217 code.  [default: USD]")
@_billing
@_credit_limit
@limit_options
@_cache_tokens
@database_job
async def create_tenant(tx: Transaction, **options: str | None) -> Tenant:
    """Add a tenant."""
    return await service.create_tenant(tx, from_options(NewTenant, options))


@tenants.command("update")
@click.argument("tenant")
@click.option("--name", help="A new name.")
@_billing
@_credit_limit
@limit_options
@_cache_tokens
@database_job
async def update_tenant(tx: Transaction, tenant: str, **options: str | None) -> Tenant:
    """Change what the options name, and leave the rest."""
    return await service.update_tenant(
        tx, await tenant_id_of(tx, tenant), from_options(TenantChange, options)
    )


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


@tenants.command("suspend")
@click.argument("tenant")
@database_job
async def suspend_tenant(tx: Transaction, tenant: str) -> Tenant:
    """Refuse all of a tenant's keys."""
    return await service.set_suspended(tx, await tenant_id_of(tx, tenant), suspended=True)


@tenants.command("resume")
@click.argument("tenant")
@database_job
async def resume_tenant(tx: Transaction, tenant: str) -> Tenant:
    """End a suspension."""
    return await service.set_suspended(tx, await tenant_id_of(tx, tenant), suspended=False)
