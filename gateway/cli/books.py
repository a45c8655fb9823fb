"""Commands that check the books."""

from functools import partial
from pathlib import Path

import click

from billing.accounts.repository import tenant_id_of
from billing.audit.repository import list_events
from billing.audit.schemas import AuditEvent
from billing.metering.spool import spool_folder, unposted_usage
from billing.reconcile import reconcile as reconcile_database
from billing.store.installation import installation_id
from billing.store.transaction import Transaction
from gateway.cli.jobs import database_job, every_page
from gateway.cli.settings import resolve_database_url, store_settings
from gateway.store import migrate, run_job


@click.command()
@store_settings
def reconcile(database_url: str | None, data_dir: Path) -> None:
    """Check the records against prices, rollups, budgets, the ledger and invoices.

    It names each difference, and exits with 1 if there is any. The server may be running.
    """
    url = resolve_database_url(database_url, data_dir)
    migrate(url)
    result = run_job(url, reconcile_database, None)
    if not result.tenants:
        raise click.ClickException(
            "this database has no tenants; give the server's --data-dir or --database-url"
        )
    differences = result.differences + unposted_usage(
        spool_folder(data_dir, run_job(url, installation_id, None))
    )
    for difference in differences:
        click.echo(difference)
    pruned = f", and {result.pruned_records} pruned" if result.pruned_records else ""
    click.echo(
        f"Tenants: {result.tenants}. Records: {result.records}{pruned}. Differences: {len(differences)}."
    )
    raise SystemExit(1 if differences else 0)


@click.command()
@click.option("--tenant", help="Only what concerns this one: an id or a name.")
@database_job
async def audit(tx: Transaction, tenant: str | None) -> list[AuditEvent]:
    """List what operators have changed, newest first."""
    tenant_id = None if tenant is None else await tenant_id_of(tx, tenant)
    return await every_page(partial(list_events, tx, tenant_id=tenant_id))
