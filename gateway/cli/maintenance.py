"""Commands that keep the database in shape."""

from datetime import timedelta
from pathlib import Path

import click

import migrations
from billing.metering.pruning import Pruned, prune_records
from billing.metering.spool import spool_folder
from billing.store.database import Database
from billing.store.installation import installation_id
from gateway.cli.jobs import cli_actor, database_command
from gateway.cli.settings import RECORD_DAYS, resolve_database_url, store_settings
from gateway.store import with_database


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
        folder = spool_folder(click.get_current_context().params["data_dir"], await installation_id(tx))
    return await prune_records(database, timedelta(days=days), folder, cli_actor())
