"""Commands that copy the whole database."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import click

from billing.audit.repository import audit
from billing.metering.spool import spool_folder, unposted_usage
from billing.store.database import Database
from billing.store.installation import installation_id
from gateway.backups import moving
from gateway.backups.file import MAGIC, BackupReader, write_backup
from gateway.backups.loading import check_revision, load
from gateway.backups.snapshot import Snapshot
from gateway.cli.files import OUTPUT, writing
from gateway.cli.jobs import cli_actor
from gateway.cli.settings import resolve_database_url, store_settings
from gateway.store import embedded_url, is_unmade, with_database


@click.command()
@click.argument("file", type=OUTPUT)
@store_settings
def backup(file: Path, database_url: str | None, data_dir: Path) -> None:
    """Write the whole database to FILE, or with - to standard output. The server may be running.

    The file holds secrets and what tenants have stored, so only you can read it.
    """
    url = _existing(database_url or embedded_url(data_dir))
    _check_destination(file)

    async def write(database: Database) -> None:
        async with database.snapshot() as tx:
            snapshot = await Snapshot.of(tx)
            folder = spool_folder(data_dir, await installation_id(tx))
            try:
                with writing(file, private=True) as opened:
                    await write_backup(opened, snapshot.manifest, snapshot.rows())
            except BrokenPipeError:
                raise click.ClickException("the pipe was closed before the backup's end") from None
        click.echo(f"Backed up {snapshot.row_count:,} rows of {database}.", err=True)
        _warn_of_omissions(snapshot, unposted_usage(folder))

    with_database(url, write)


@click.command()
@click.argument("file", type=click.File("rb"))
@store_settings
def restore(file: BinaryIO, database_url: str | None, data_dir: Path) -> None:
    """Fill a new or empty database from a backup in FILE, or with - from standard input.

    Stop the servers of the database that it replaces first.
    """
    name = getattr(file, "name", "standard input")
    try:
        if file.seekable():  # so that damage is found in seconds, and before any database is made
            BackupReader(file, name).check_the_rest()
            file.seek(0)
        reader = BackupReader(file, name)
    except OSError as error:
        raise click.ClickException(f"cannot read {name}: {error.strerror or error}") from error
    check_revision(reader.manifest)

    async def fill(database: Database) -> None:
        async with database.write(cli_actor()) as tx:
            count = await load(tx, reader.manifest, reader.rows())
            await audit(tx, "database.restore", None, await installation_id(tx))
        taken_at = f"{reader.manifest.taken_at:%Y-%m-%d %H:%M:%S} UTC"
        click.echo(f"Restored and checked {count:,} rows in {database}, as they were at {taken_at}.")

    url = resolve_database_url(database_url, data_dir)
    if is_unmade(url) and (new_file := Database(url).file):
        with suppress(OSError):  # opening it reports that
            new_file.touch(mode=0o600)  # as private as the backup
    with_database(url, fill)


@click.command()
@click.argument("postgresql_url")
@store_settings
def move(postgresql_url: str, database_url: str | None, data_dir: Path) -> None:
    """Move the embedded database to an empty one in PostgreSQL. Stop the server first.

    To keep a password off the command line, leave it out of the URL and set PGPASSWORD.
    """
    target = Database(postgresql_url)
    if not target.is_postgresql:
        raise click.UsageError("POSTGRESQL_URL must look like postgresql://user:password@host/name")
    if not database_url or database_url == postgresql_url:  # the settings may have been changed ahead
        database_url = embedded_url(data_dir)
    if Database(database_url).is_postgresql:
        raise click.UsageError(
            "the settings name a database in PostgreSQL; copy that with `saltgate backup` and `restore`"
        )

    async def copy(source: Database) -> None:
        try:
            snapshot = await moving.move(source, target, data_dir, cli_actor())
        finally:
            await target.close()
        click.echo(
            f"Moved and checked {snapshot.row_count:,} rows. From now on give {target} as --database-url, "
            f"SALTGATE_DATABASE_URL, or database_url in saltgate.toml, and keep the data folder.\n"
            f"Saltgate will refuse to use {source}. Delete that file once you have a backup."
        )
        _warn_of_omissions(snapshot, [])

    with_database(_existing(database_url), copy)


def _existing(url: str) -> str:
    if is_unmade(url):
        raise click.ClickException(
            f"there is no database at {Database(url).file}; give the server's --data-dir or --database-url"
        )
    return url


def _check_destination(file: Path) -> None:
    if str(file) == "-":
        if sys.stdout.isatty():
            raise click.UsageError("a backup is not text; name a file, or pipe it to another command")
        return
    try:
        if file.is_file():
            with file.open("rb") as existing:
                if existing.read(len(MAGIC)) not in (MAGIC, b""):  # such as the database itself
                    raise click.ClickException(f"{file} exists and is not a backup; choose another name")
    except OSError as error:
        raise click.ClickException(f"cannot replace {file}: {error.strerror or error}") from error


def _warn_of_omissions(snapshot: Snapshot, unposted: list[str]) -> None:
    for omission in (*(f"the table {name} is not Saltgate's" for name in snapshot.left_out), *unposted):
        click.echo(f"Warning: not copied: {omission}", err=True)
