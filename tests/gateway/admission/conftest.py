from contextlib import AsyncExitStack

import pytest

from harness import programs
from saltgate import migrations
from tests.support.backends import ScriptedBackend
from tests.support.books import Books
from tests.support.cluster import Cluster
from tests.support.databases import with_books

ONE_A_TOKEN = {"input": "0", "cache_read": "0", "output": "1000000"}
OTHER = "org/other:key_8b"


@pytest.fixture(scope="session")
def _priced(new_database_url):
    async def prepare(books):
        await migrations.upgrade(books.database)
        for model in "m", OTHER:
            await books.price(ONE_A_TOKEN, model=model)

    with_books(url := new_database_url(), prepare)
    return url


@pytest.fixture
async def cluster(copy_database, _priced, tmp_path):
    """One worker on SQLite, or two on PostgreSQL and Redis. Each token of output costs 1."""
    async with AsyncExitStack() as stack:
        books = Books(copy_database(_priced))
        stack.push_async_callback(books.database.close)
        redis = stack.enter_context(programs.running_redis()) if books.database.is_postgresql else None
        cluster = Cluster(stack, books, redis, tmp_path, lambda: {"m": ScriptedBackend()})
        await cluster.restart()
        yield cluster
        await books.assert_reconciled()
