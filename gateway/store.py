"""The database for work outside the HTTP workers: commands, and the server's start."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from saltgate import migrations
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction

T = TypeVar("T")


def is_unmade(database_url: str) -> bool:
    """Whether the URL names an SQLite file that is missing or empty, so that opening it would make one."""
    file = Database(database_url).file
    try:
        return file is not None and not (file.exists() and file.stat().st_size)
    except OSError as error:
        raise StoreError(f"cannot use the database at {file}: {error.strerror}") from error


def migrate(database_url: str) -> None:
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
