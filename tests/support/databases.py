"""Looking into a database from a test that has no event loop."""

import asyncio

from sqlalchemy import text

import saltgate.billing.core.store.registry  # so that `metadata` has these tables before a command does
import saltgate.billing.pools.repository  # noqa: F401
from saltgate.billing.core.store.columns import metadata
from saltgate.gateway.store import run_job
from tests.support.books import Books


def everything_in(url):
    """Each table's rows, as the code reads them."""

    async def read(tx):
        return {
            table.name: sorted(map(repr, await tx.connection.execute(table.select())))
            for table in metadata.sorted_tables
        }

    return run_job(url, read, None)


def execute(url, statement):
    async def run(tx):
        result = await tx.connection.execute(text(statement))
        return [tuple(row) for row in result] if result.returns_rows else None

    return run_job(url, run, "test")


def with_books(url, work, now=None):
    async def run():
        books = Books(url)
        books.now = now or books.now
        try:
            return await work(books)
        finally:
            await books.database.close()

    return asyncio.run(run())
