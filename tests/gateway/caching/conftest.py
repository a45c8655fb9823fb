from contextlib import AsyncExitStack

import pytest

import migrations
from billing.reconcile import reconcile
from harness import programs
from tests.support.books import Books
from tests.support.cluster import Cluster


@pytest.fixture
async def new_cluster(new_database_url, tmp_path, request):
    """One worker on SQLite with leases in memory, or two on PostgreSQL with Redis."""
    async with AsyncExitStack() as stack:
        books = Books(new_database_url())
        stack.push_async_callback(books.database.close)
        await migrations.upgrade(books.database)
        redis = None
        if books.database.is_postgresql:
            request.getfixturevalue("redis_url")
            redis = stack.enter_context(programs.running_redis())

        async def start(backends, **settings):
            cluster = Cluster(stack, books, redis, tmp_path, backends, **settings)
            await cluster.restart()
            return cluster

        yield start
        assert (await books.do(reconcile)).differences == []
