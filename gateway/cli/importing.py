import os
import tempfile
from pathlib import Path

import click

from saltgate import migrations
from saltgate.billing.core.store.database import Database
from saltgate.gateway.cli.jobs import cli_actor, print_json
from saltgate.gateway.cli.keys import fixed_admin_hash
from saltgate.gateway.cli.settings import cipher_of, resolve_database_url, store_settings
from saltgate.gateway.embedded import embedded_url
from saltgate.gateway.importing.history import ImportHistory
from saltgate.gateway.importing.planner import Planner
from saltgate.gateway.importing.report import Report
from saltgate.gateway.importing.writer import PlanWriter
from saltgate.gateway.store import is_unmade, migrate, run_job, with_database

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group("import")
def import_from() -> None:
    """Bring in the models, tenants and keys of another gateway."""


@import_from.command("litellm")
@click.argument("litellm_config", metavar="CONFIG", type=_INPUT)
@click.argument("exports", metavar="[EXPORT]...", type=_INPUT, nargs=-1)
@click.option("--dry-run", is_flag=True, help="List the same, and change nothing.")
@store_settings
def import_from_litellm(
    litellm_config: Path, exports: tuple[Path, ...], dry_run: bool, database_url: str | None, data_dir: Path
) -> None:
    """Import LiteLLM's config.yaml, and exports of its keys, teams, users and budgets.

    An EXPORT is JSON from LiteLLM's API, or CSV or JSON of its tables. Old keys go on working. What is here
    already is never changed, so this can be run again. It lists whatever has no equal here.
    """
    from saltgate.gateway.importing.litellm.config import Config  # PyYAML would slow every other command
    from saltgate.gateway.importing.litellm.export import Export
    from saltgate.gateway.importing.litellm.service import plan_import

    config, export = Config.read(litellm_config, os.environ), Export(exports)
    cipher, admin_hash = cipher_of(data_dir), fixed_admin_hash()

    async def work(database: Database) -> Report:
        async with database.snapshot() as tx:
            planner = Planner(tx, await ImportHistory.read(tx), admin_hash)
            await plan_import(planner, config, export)
        if not dry_run:
            await PlanWriter(database, cli_actor(), cipher, admin_hash).write(planner.plan)
        return planner.report

    with tempfile.TemporaryDirectory() as scratch:
        if dry_run:
            url = _for_dry_run(database_url or embedded_url(data_dir), Path(scratch))
        else:
            migrate(url := resolve_database_url(database_url, data_dir))
        print_json(with_database(url, work))
    if dry_run:
        click.echo("This was a dry run: nothing has changed.", err=True)


def _for_dry_run(url: str, scratch: Path) -> str:
    """A database that does not exist yet is made in `scratch` instead."""

    if is_unmade(url) or not (revision := run_job(url, migrations.revision_of)):
        migrate(url := embedded_url(scratch))
    elif revision != migrations.revisions()[0]:
        raise click.ClickException("the database has an older format; run `saltgate migrate` first")
    return url
