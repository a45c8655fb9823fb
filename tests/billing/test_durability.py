"""Usage frees its tenants' rows before it is durable on PostgreSQL, and is acknowledged only after."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta
from types import SimpleNamespace

import psycopg
import pytest
from sqlalchemy import text

from harness import programs
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.receipts import find_receipt
from saltgate.billing.metering.replay import replay
from saltgate.billing.metering.repository import get_record
from saltgate.billing.metering.schemas import Posting, Receipt
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.metering.spending import ALL_TIME, Total
from saltgate.gateway.doctor.database import check_partitions
from saltgate.migrations import upgrade
from tests.support.books import Books

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' ORDER BY backend_start"


@pytest.fixture(scope="module")
def own_server(postgres):
    """Nothing but a commit that waits writes its log out. Only who asks for it waits for the standby."""
    lazy = {"wal_writer_delay": "10s", "bgwriter_delay": "10s", "autovacuum": "off", "fsync": "off"}
    with programs.running_postgres(
        synchronous_commit="local", synchronous_standby_names="absent", **lazy
    ) as server:
        server.url = server.new_database()
        yield server


@pytest.fixture
async def books(own_server):
    books = Books(own_server.url)
    await upgrade(books.database)
    yield books
    await books.database.close()


async def by_replay(database, postings):
    return await replay(database, None, postings)


async def test_an_immediate_stop_loses_nothing_that_was_acknowledged(own_server, books, use):
    for post in (commit_usage, by_replay):
        await post(books.database, [Posting(record := use(output=1))])
        own_server.stop(crash=True)
        own_server.start()
        assert await books.do(get_record, record.id) == record
    await books.assert_reconciled()


async def test_rights_on_the_tables_do_for_commits_but_not_for_partitions(books, use):
    with psycopg.connect(books.url) as admin:
        admin.execute("CREATE ROLE app LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO app")
        functions = "SELECT oid::regprocedure FROM pg_proc WHERE proname = 'pg_logical_emit_message'"
        for [function] in admin.execute(functions).fetchall():
            admin.execute(f"REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC")
    database = Database(url := books.url.replace("postgres@", "app@"), books.database.clock)
    for post in (commit_usage, by_replay):
        assert await post(database, [Posting(use(output=1))])
    await database.close()
    setup = SimpleNamespace(is_migrated=True, config=SimpleNamespace(database_url=url))
    [finding] = await asyncio.to_thread(list, check_partitions(setup))
    assert "the owner of usage_records" in str(finding)


async def test_workers_wait_for_the_standby_together_and_not_for_each_other(own_server, books, use, missing):
    if not programs.pgbouncer_program():
        missing("PgBouncer", "apt-get install pgbouncer, or brew install pgbouncer")
    postings = [Posting(use(uncached=10**6)) for _ in range(6)]
    first, tomorrow = postings[0].record, books.now + timedelta(days=1)
    postings[0] = Posting(
        first, receipt := Receipt(first.tenant_id, b"key", b"", first.id, b"reply", tomorrow)
    )

    async def retry(database, _postings):
        async with database.read() as tx:
            return await find_receipt(tx, first.tenant_id, b"key")

    async with AsyncExitStack() as stack:
        admin = stack.enter_context(psycopg.connect(books.url, autocommit=True))
        admin.execute(f"ALTER DATABASE {admin.info.dbname} SET synchronous_commit = on")
        port = stack.enter_context(programs.running_pgbouncer(own_server))
        direct, pooled, tasks = books.url, books.url.replace(f":{own_server.port}/", f":{port}/"), []

        async def start(work, url, posting):
            stack.push_async_callback((database := Database(url, books.database.clock)).close)
            tasks.append(asyncio.create_task(work(database, [posting])))
            while len(admin.execute(WAITING).fetchall()) < len(tasks):
                assert not any(task.done() for task in tasks), tasks
                assert not admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall()
                await asyncio.sleep(0.01)

        ways = [(work, url) for work in (commit_usage, by_replay) for url in (direct, pooled)]
        for (work, url), posting in zip(ways, postings, strict=False):
            await start(work, url, posting)
        for work, url in [*ways, (retry, direct)]:  # each finds the first record, which is not yet durable
            await start(work, url, postings[0])

        for work, posting in zip((commit_usage, by_replay), postings[4:], strict=True):
            await start(work, direct, posting)
            admin.execute("SELECT pg_cancel_backend(%s)", admin.execute(WAITING).fetchall()[-1])
            with pytest.raises(StoreError, match="standby was cancelled"):
                await tasks.pop()

        assert not any(task.done() for task in tasks)
        admin.execute("ALTER SYSTEM SET synchronous_standby_names = ''")
        admin.execute("SELECT pg_reload_conf()")
        *totals, found = await asyncio.gather(*tasks)
    spent = [one[Total(ALL_TIME, first.tenant_id)] for one in totals]
    assert (spent, found) == (list(map(Amount, [1, 2, 3, 4, 4, 4, 4, 4])), receipt)
    await books.assert_reconciled()


async def test_connections_that_a_burst_opened_are_closed_once_idle(postgres, monkeypatch):
    database, together = Database(postgres.new_database()), asyncio.Barrier(4)

    async def count_connections(*, in_a_burst=False):
        async with database.read() as tx:
            if in_a_burst:
                await together.wait()
            ours = "datname = current_database() AND application_name = 'saltgate'"
            return await tx.connection.scalar(text(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}"))

    for _ in range(2):
        await asyncio.gather(*(count_connections(in_a_burst=True) for _ in range(4)))
        assert await count_connections() == 4
        with monkeypatch.context() as later:
            later.setattr("saltgate.billing.core.store.postgresql._IDLE_SECONDS", 0)
            async with asyncio.timeout(30):
                while await count_connections() > 1:
                    pass  # their sessions take a moment to end
    await database.close()
