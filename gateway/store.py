"""The database for work outside the HTTP workers: commands, and the server's start."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import click
from sqlalchemy import URL

from billing.errors import StoreError
from billing.store.database import Database
from billing.store.transaction import Transaction

T = TypeVar("T")


def embedded_url(data_dir: Path) -> str:
    """Unlike `embedded_database_url`, it makes nothing."""
    return URL.create("sqlite", database=str(_embedded_file(data_dir))).render_as_string()


def embedded_database_url(data_dir: Path, *, announce: bool = True) -> str:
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
    """Whether it names an SQLite file that opening it would make."""
    file = Database(database_url).file
    try:
        return file is not None and not (file.exists() and file.stat().st_size)
    except OSError as error:
        raise StoreError(f"cannot use the database at {file}: {error.strerror}") from error


def migrate(database_url: str) -> None:
    import migrations  # Alembic would take memory in every worker

    with_database(database_url, migrations.upgrade)


def run_job(database_url: str, job: Callable[[Transaction], Awaitable[T]], actor: str | None) -> T:
    return with_database(database_url, lambda database: in_transaction(database, job, actor))


async def in_transaction(
    database: Database, job: Callable[[Transaction], Awaitable[T]], actor: str | None
) -> T:
    """Without an `actor` to answer for changes, it is a snapshot."""
    async with database.write(actor) if actor else database.snapshot() as tx:
        return await job(tx)


def with_database(database_url: str, work: Callable[[Database], Awaitable[T]]) -> T:
    async def run() -> T:
        database = Database(database_url)
        try:
            return await work(database)
        finally:
            await database.close()

    return asyncio.run(run())
