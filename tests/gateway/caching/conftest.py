from contextlib import AsyncExitStack

import pytest

from harness import programs
from tests.support.books import Books
from tests.support.cluster import Cluster


@pytest.fixture
async def new_cluster(migrated_url, tmp_path, request):
    """One worker on SQLite with leases in memory, or two on PostgreSQL with Redis."""
    async with AsyncExitStack() as stack:
        books = Books(migrated_url)
        stack.push_async_callback(books.database.close)
        redis = None
        if books.database.is_postgresql:
            request.getfixturevalue("redis_url")
            redis = stack.enter_context(programs.running_redis())

        async def start(backends, **settings):
            cluster = Cluster(stack, books, redis, tmp_path, backends, **settings)
            await cluster.restart()
            return cluster

        yield start
        await books.assert_reconciled()
