"""The database for work outside the HTTP workers: commands, and the server's start."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import click
from sqlalchemy import URL

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction

T = TypeVar("T")


def embedded_url(data_dir: Path) -> str:
    """The URL of the SQLite file in the data folder, which need not exist."""
    return URL.create("sqlite", database=str(_embedded_file(data_dir))).render_as_string()


def embedded_database_url(data_dir: Path, *, announce: bool = True) -> str:
    """The URL of the SQLite file in the data folder. Both are made if they are missing."""
    file = _embedded_file(data_dir)
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not file.exists():
            file.touch(mode=0o600)  # it holds the secret behind the cache salts
            if announce:  # because it is also what a mistyped or forgotten --data-dir leads to
                click.echo(f"Starting a new database at {file}", err=True)
    except OSError as error:
        raise StoreError(f"cannot use the data folder {data_dir}: {error}") from error
    return embedded_url(data_dir)


def _embedded_file(data_dir: Path) -> Path:
    try:
        return data_dir.expanduser().resolve() / "saltgate.db"
    except (OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"cannot use the data folder {data_dir}: {error}") from error


def is_unmade(database_url: str) -> bool:
    """Whether the URL names an SQLite file that is missing or empty, so that opening it would make one."""
    file = Database(database_url).file
    try:
        return file is not None and not (file.exists() and file.stat().st_size)
    except OSError as error:
        raise StoreError(f"cannot use the database at {file}: {error.strerror}") from error


def migrate(database_url: str) -> None:
    from saltgate import migrations  # Alembic would take memory in every worker

    with_database(database_url, migrations.upgrade)


def run_job(database_url: str, job: Callable[[Transaction], Awaitable[T]], actor: str | None = None) -> T:
    """Run `job` in one transaction. Without an `actor` to answer for changes, that is a snapshot."""

    async def work(database: Database) -> T:
        async with database.write(actor) if actor else database.snapshot() as tx:
            return await job(tx)

    return with_database(database_url, work)


def with_database(database_url: str, work: Callable[[Database], Awaitable[T]]) -> T:
    async def run() -> T:
        database = Database(database_url)
        try:
            return await work(database)
        finally:
            await database.close()

    return asyncio.run(run())
