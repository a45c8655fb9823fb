from functools import partial

import click

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.cache_advice.misses import MissReport, miss_report
from saltgate.billing.cache_advice.report import AdviceInputs, AdviceReport
from saltgate.billing.caching import repository
from saltgate.billing.caching.repository import purge_cache
from saltgate.billing.caching.schemas import Lease
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.query import parse_range
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.settings import together

_range_options = together(
    click.option("--from", "start", default="", metavar="TIME", help="[default: a week before --to]"),
    click.option("--to", "end", default="", metavar="TIME", help="Not included.  [default: now]"),
)


@click.group()
def cache() -> None:
    """Look into tenants' prompt caches. TENANT is an id or a name."""


@cache.command("leases")
@click.argument("tenant", required=False)
@database_report
async def list_leases(tx: Transaction, tenant_id: str | None) -> list[Lease]:
    """List the leases that have not expired."""
    return await every_page(partial(repository.list_leases, tx, tenant_id=tenant_id))


@cache.command("advice")
@click.argument("tenant")
@_range_options
@database_report
async def advise(tx: Transaction, tenant_id: str, start: str, end: str) -> AdviceReport:
    """Show what the cache has saved, and what each TTL would have cost."""
    evidence = await AdviceInputs.gather(tx, tenant_id, *parse_range(start, end))
    return await evidence.advise()


@cache.command("misses")
@click.argument("tenant")
@_range_options
@click.option("--key", "key_id", metavar="KEY_ID", help="Only this key's.")
@click.option("--model", help="Only this model's.")
@database_report
async def count_misses(
    tx: Transaction, tenant_id: str, start: str, end: str, key_id: str | None, model: str | None
) -> MissReport:
    """Count a tenant's cache misses by reason."""
    return await miss_report(tx, tenant_id, *parse_range(start, end), key_id=key_id, model=model)


@cache.command("purge")
@click.argument("tenant")
@database_job
async def purge(tx: Transaction, tenant_id: str) -> Tenant:
    """End a tenant's leases without a refund, and delete what they kept."""
    return await purge_cache(tx, tenant_id)
