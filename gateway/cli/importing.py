import os
import tempfile
from functools import partial
from pathlib import Path

import click

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.core.cipher import KEY_FILE, Cipher
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import lock_installation
from saltgate.gateway.cli.jobs import cli_actor, print_json
from saltgate.gateway.cli.keys import fixed_admin_hash
from saltgate.gateway.cli.settings import cipher_of, resolve_database_url, store_settings
from saltgate.gateway.importing.history import ImportHistory
from saltgate.gateway.importing.importer import Importer
from saltgate.gateway.importing.report import Report
from saltgate.gateway.store import embedded_url, is_unmade, migrate, run_job, with_database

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
    from saltgate.gateway.importing.litellm.service import import_litellm

    config, export = Config.read(litellm_config, os.environ), Export(exports)

    async def work(cipher: Cipher, database: Database) -> Report:
        async with database.write(cli_actor()) as tx:
            await lock_tenants(tx, None)  # before the installation, in the order that every writer keeps
            await lock_installation(tx)
            importer = Importer(tx, await ImportHistory.read(tx), cipher, fixed_admin_hash())
            report = await import_litellm(importer, config, export)
            if dry_run:
                await tx.connection.rollback()
            return report

    with tempfile.TemporaryDirectory() as scratch:
        if dry_run:
            url, cipher = _for_dry_run(database_url or embedded_url(data_dir), data_dir, Path(scratch))
        else:
            url, cipher = resolve_database_url(database_url, data_dir), cipher_of(data_dir)
        migrate(url)
        print_json(with_database(url, partial(work, cipher)))
    if dry_run:
        click.echo("This was a dry run: nothing has changed.", err=True)


def _for_dry_run(url: str, data_dir: Path, scratch: Path) -> tuple[str, Cipher]:
    """A database or an encryption key that does not exist yet is made in `scratch` instead."""
    from saltgate import migrations

    revision = None if is_unmade(url) else run_job(url, migrations.revision_of)
    if revision not in (None, migrations.revisions()[0]):
        raise click.ClickException("the database has an older format; run `saltgate migrate` first")
    has_key = os.access(data_dir.expanduser() / KEY_FILE, os.F_OK)
    return url if revision else embedded_url(scratch), cipher_of(data_dir if has_key else scratch)
