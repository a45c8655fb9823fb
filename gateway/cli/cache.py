from functools import partial

import click

from billing.accounts.repository import tenant_id_of
from billing.accounts.schemas import Tenant
from billing.caching import repository
from billing.caching.advice import AdviceReport, Evidence
from billing.caching.schemas import Lease
from billing.caching.service import purge_cache
from billing.metering.query import parse_range
from billing.store.transaction import Transaction
from gateway.cli.jobs import database_job, database_report, every_page


@click.group()
def cache() -> None:
    """Look into tenants' prompt caches. TENANT is an id or a name."""


@cache.command("leases")
@click.argument("tenant", required=False)
@database_report
async def list_leases(tx: Transaction, tenant: str | None) -> list[Lease]:
    """List the leases that have not expired."""
    tenant_id = None if tenant is None else await tenant_id_of(tx, tenant)
    return await every_page(partial(repository.list_leases, tx, tenant_id=tenant_id))


@cache.command("advice")
@click.argument("tenant")
@click.option("--from", "start", default="", metavar="TIME", help="[default: a week before --to]")
@click.option("--to", "end", default="", metavar="TIME", help="Not included.  [default: now]")
@database_report
async def advise(tx: Transaction, tenant: str, start: str, end: str) -> AdviceReport:
    """Show what the cache has saved, and what each TTL would have cost."""
    evidence = await Evidence.gather(tx, await tenant_id_of(tx, tenant), *parse_range(start, end))
    return await evidence.advise()


@cache.command("purge")
@click.argument("tenant")
@database_job
async def purge(tx: Transaction, tenant: str) -> Tenant:
    """End a tenant's leases without a refund, and delete what they kept."""
    return await purge_cache(tx, await tenant_id_of(tx, tenant))
