"""Commands that copy the whole database, and that confirm the invoice numbers after a restore."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import click
from msgspec import Struct

from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import installation_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.numbering import (
    Series,
    confirm_last_number,
    how_to_confirm,
    last_number,
    mark_numbers_unconfirmed,
    unconfirmed_series,
)
from saltgate.billing.metering.spool import unposted_usage
from saltgate.billing.payments.automatic.service import stop_all_after_restore
from saltgate.gateway.backups import moving
from saltgate.gateway.backups.file import MAGIC, BackupReader, write_backup
from saltgate.gateway.backups.loading import check_revision, load
from saltgate.gateway.backups.tables import Snapshot
from saltgate.gateway.cli.files import OUTPUT, writing
from saltgate.gateway.cli.jobs import cli_actor, database_job, own_spool_folder
from saltgate.gateway.cli.settings import resolve_database_url, store_settings, together
from saltgate.gateway.embedded import embedded_url
from saltgate.gateway.store import is_unmade, with_database


class LastNumbers(Struct, frozen=True, omit_defaults=True):
    """The operator's word on which numbers were the last to be issued before a restore."""

    last_invoice: int | None = None
    last_credit_note: int | None = None


def _number(text: str) -> int:
    if not (found := re.fullmatch(r"(?:.*[^0-9])?([0-9]{1,12})", text)):
        raise ValueError(f"{text!r} does not end in a number, as INV-000003 does")
    return int(found[1])


_LAST = "that was ever issued, with or without its prefix; 0 for none."
_last_number_options = together(
    click.option("--last-invoice", type=_number, metavar="NUMBER", help=f"The last invoice {_LAST}"),
    click.option("--last-credit-note", type=_number, metavar="NUMBER", help=f"The last credit note {_LAST}"),
)


async def _confirm(tx: Transaction, numbers: LastNumbers) -> None:
    given: dict[Series, int | None] = {
        "invoice": numbers.last_invoice,
        "credit_note": numbers.last_credit_note,
    }
    for series, last in given.items():
        if last is not None:
            await confirm_last_number(tx, series, last)
    await audit(tx, "database.restore", None, await installation_id(tx), numbers)


@click.command("confirm-numbers")
@_last_number_options
@database_job
async def confirm_numbers(tx: Transaction, **given: int | None) -> LastNumbers:
    """After a restore, say which numbers were the last to be issued. New ones follow those."""
    if (numbers := LastNumbers(**given)) == LastNumbers():
        raise click.UsageError("give --last-invoice, --last-credit-note or both")
    await _confirm(tx, numbers)
    return numbers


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
            folder = await own_spool_folder(tx)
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
@_last_number_options
@store_settings
def restore(file: BinaryIO, database_url: str | None, data_dir: Path, **last_numbers: int | None) -> None:
    """Fill a new or empty database from a backup in FILE, or with - from standard input.

    Stop the servers of the database that it replaces first. No invoice or credit note is issued afterwards
    until the last number of its kind is given, here or to `saltgate confirm-numbers`. Each automatic
    top-up stops until its tenant resumes it.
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
            await mark_numbers_unconfirmed(tx)
            await stop_all_after_restore(tx)
            await _confirm(tx, LastNumbers(**last_numbers))
            in_doubt = {series: await last_number(tx, series) for series in await unconfirmed_series(tx)}
        taken_at = f"{reader.manifest.taken_at:%Y-%m-%d %H:%M:%S} UTC"
        click.echo(f"Restored and checked {count:,} rows in {database}, as they were at {taken_at}.")
        for series, last in in_doubt.items():
            click.echo(
                f"The backup's last {series.replace('_', ' ')} is number {last}. No more are issued until "
                f"you give the last that was ever issued, with {how_to_confirm(series)}."
            )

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
