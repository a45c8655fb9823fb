"""Commands that check the books and keep the database in shape."""

from datetime import timedelta
from pathlib import Path

import click

from saltgate import migrations
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.pruning import Pruned, prune_records
from saltgate.billing.metering.spool import unposted_usage
from saltgate.billing.operations.reconcile import reconcile as reconcile_database
from saltgate.gateway.cli.jobs import (
    cli_actor,
    database_command,
    own_spool_folder,
)
from saltgate.gateway.cli.settings import RECORD_DAYS, resolve_database_url, store_settings
from saltgate.gateway.store import with_database


@click.command()
@store_settings
def migrate(database_url: str | None, data_dir: Path) -> None:
    """Bring the database to this release's format, and do nothing else."""
    url = resolve_database_url(database_url, data_dir)
    before, after = with_database(url, migrations.upgrade), migrations.revisions()[0]
    if before == after:
        click.echo(f"{Database(url)} has format {after} already.")
    else:
        click.echo(f"Migrated {Database(url)} from {f'format {before}' if before else 'empty'} to {after}.")


@click.command()
@click.option("--older-than", "days", type=RECORD_DAYS, required=True, metavar="DAYS", help="Whole days.")
@database_command
async def prune(database: Database, days: int) -> Pruned:
    """Delete old request records. Rollups, the ledger and invoices stay. The server may be running."""
    async with database.read() as tx:
        folder = await own_spool_folder(tx)
    return await prune_records(database, timedelta(days=days), folder, cli_actor())


@click.command()
@database_command
async def reconcile(database: Database) -> None:
    """Check the records against prices, rollups, budgets, the ledger and invoices.

    It names each difference, and exits with 1 if there is any. The server may be running.
    """
    result = await reconcile_database(database)
    if not result.tenants:
        raise click.ClickException(
            "this database has no tenants; give the server's --data-dir or --database-url"
        )
    async with database.read() as tx:
        differences = result.differences + unposted_usage(await own_spool_folder(tx))
    for difference in differences:
        click.echo(difference)
    pruned = f", and {result.pruned_records} pruned" if result.pruned_records else ""
    click.echo(
        f"Tenants: {result.tenants}. Records: {result.records}{pruned}. Differences: {len(differences)}."
    )
    raise SystemExit(1 if differences else 0)
