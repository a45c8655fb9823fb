"""Records in partitions, which only PostgreSQL has."""

import asyncio
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from msgspec.structs import replace
from sqlalchemy import text

from harness import programs
from saltgate import migrations
from saltgate.billing.core.errors import StoreError
from saltgate.billing.metering.partitions import dropping, locks, making, sums
from saltgate.billing.metering.partitions.catalog import DAY, NO_END, list_partitions
from saltgate.billing.metering.partitions.dropping import sum_ahead
from saltgate.billing.metering.partitions.making import make_partitions
from saltgate.billing.metering.pruning import prune_records
from saltgate.billing.metering.repository import horizon_if_pruned
from saltgate.billing.metering.rollups import Rollup, roll_up
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.tables import partition_sums, pruned_usage, summed_partitions, usage_records
from saltgate.billing.operations.reconcile import Reconciliation, reconcile
from saltgate.billing.prices.tokens import Tokens
from saltgate.gateway.backups.loading import load
from saltgate.gateway.backups.tables import Snapshot
from tests.support.books import Books

pytestmark = pytest.mark.parametrize("new_database_url", ["postgresql"], indirect=True)

MIDNIGHT = datetime(2027, 1, 16, tzinfo=UTC)  # at the end of the books' first day
MOMENT = timedelta(microseconds=1)


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(sums, "RECORDS_AT_ONCE", 2)
    monkeypatch.setattr(making, "AHEAD", DAY)
    monkeypatch.setattr(locks, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def prune(books, tmp_path):
    async def prune(days=1):
        return (await prune_records(books.database, days * DAY, tmp_path)).records

    return prune


async def sql(books, statement):
    result = await books.do(lambda tx: tx.connection.execute(text(statement)))
    return [tuple(row) for row in result] if result.returns_rows else None


async def places(books):
    """The end of each record's partition's name, in the order of their ids."""
    rows = await sql(books, "SELECT tableoid::regclass::text FROM usage_records ORDER BY id")
    return [name.removeprefix("usage_records_").removeprefix("2027") for [name] in rows]


async def names(books):
    return [one.name[14:].removeprefix("2027") for one in await books.do(list_partitions)]


async def summed_ahead(books, prune):
    """Move on to when the first day is summed, and then to when it is due."""
    books.advance(days=1)
    await prune()
    await sum_ahead(books.database)
    assert await sql(books, "SELECT name, is_finished FROM summed_partitions") == [
        ("usage_records_20270115", True)
    ]
    books.advance(days=1)


async def test_a_day_is_dropped_without_being_read_and_what_was_admitted_later_stays(
    books, use, prune, monkeypatch
):
    await asyncio.gather(make_partitions(books.database), make_partitions(books.database))
    across = replace(use(MIDNIGHT - MOMENT, output=4), created_at=MIDNIGHT, end_user='"a",\\', tags=["(b)"])
    await books.post(use(output=1), use(output=2), use(output=3), across, later := use(MIDNIGHT, output=5))
    assert await places(books) == ["0115"] * 4 + ["0116"]
    await summed_ahead(books, prune)
    await books.assert_reconciled()
    monkeypatch.delattr(dropping, "sum_some")
    assert await prune() == 3
    assert (await names(books), await places(books)) == (["0116"], ["default", "0116"])
    assert await books.all(usage_records, UsageRecord) == [across, later]
    assert await reconcile(books.database) == Reconciliation(tenants=1, records=2, pruned_records=3)
    for table in (partition_sums, summed_partitions):
        assert await sql(books, f"SELECT * FROM {table}") == []


async def test_the_sums_are_those_of_roll_up(books, use, prune):
    await make_partitions(books.database)
    shapes = [
        {"tokens": Tokens(1, 2, {"5m": 3, "1h": 2**40, "1d": 0}, 4)},
        {"tokens": Tokens(), "member": "b", "tier": "batch"},
        {"units": {"image": 2, "second": 0}, "member": "b"},
        {"units": {"image": 9}, "created_at": MIDNIGHT + DAY},
        {"created_at": books.now - MOMENT},
        {},
        {},
    ]
    await books.post(*(records := [replace(use(output=7), **shape) for shape in shapes]))
    books.advance(days=2)
    assert await prune() == len(records) - 1
    found = (await books.do(lambda tx: tx.connection.execute(pruned_usage.select()))).mappings()
    expected = roll_up((record, 0) for record in records if record.created_at < MIDNIGHT)
    assert {Rollup(**row) for row in found} == set(expected)


@pytest.mark.parametrize("change", ["late", "last moment", "delete", "update", "truncate"])
async def test_a_change_after_the_sums_is_in_them_at_the_drop(books, use, prune, monkeypatch, change):
    await make_partitions(books.database)
    await books.post(use(output=1), use(output=2))
    late, lock_table = use(books.now - MOMENT, output=4), sums.lock_table
    await summed_ahead(books, prune)

    async def post_first(*arguments):
        await books.post(late)
        await lock_table(*arguments)

    damage = {
        "delete": "DELETE FROM usage_records WHERE tokens ->> 'output' = '1'",
        "update": """UPDATE usage_records SET tokens = '{"output": 5}'""",
        "truncate": "TRUNCATE usage_records",
    }
    if change == "late":
        await books.post(late)
    elif change == "last moment":
        monkeypatch.setattr(sums, "lock_table", post_first)
    else:
        await sql(books, damage[change])
    await prune()
    expected = {"late": 7, "last moment": 7, "delete": 2, "update": 10, "truncate": None}[change]
    assert await sql(books, "SELECT sum(quantity) FROM pruned_usage WHERE meter = 'output'") == [(expected,)]
    assert await names(books) == ["0116"]
    assert bool((await reconcile(books.database)).differences) == (change in damage)


async def test_a_record_without_a_partition_is_kept_once_and_moves_into_it(books, use, prune, monkeypatch):
    await make_partitions(books.database)
    books.advance(days=10)
    early = [use(books.now + step * MOMENT, output=1) for step in range(3)] + [use(books.now + DAY, output=1)]
    await books.post(*early, jumped := use(books.now + 999 * DAY, output=1))
    assert await places(books) == ["default"] * 5
    monkeypatch.setattr(making, "MOST_MOVED", 2)
    await make_partitions(books.database)
    await books.post(*early, jumped)
    assert await places(books) == ["default", "0125", "0125", "0126", "default"]
    books.advance(days=3)
    assert (await prune(), await names(books)) == (4, [])
    await books.assert_reconciled()


async def test_too_many_later_records_are_not_moved(books, use, prune, monkeypatch):
    monkeypatch.setattr(sums, "MOST_MOVED", 0)
    await make_partitions(books.database)
    await books.post(use(output=1), replace(use(output=2), created_at=MIDNIGHT))
    books.advance(days=2)
    assert (await prune(), await places(books)) == (1, ["0115"])
    books.advance(days=1)
    assert (await prune(), await names(books)) == (1, [])
    await books.assert_reconciled()


async def test_past_their_bound_partitions_are_wide_and_pruned_row_by_row(books, use, prune, monkeypatch):
    monkeypatch.setattr(making, "MOST_DAILY", 2)
    await make_partitions(books.database)
    await books.post(use(MIDNIGHT, output=1), use(MIDNIGHT + 50 * DAY, output=1))
    books.advance(days=50)
    await make_partitions(books.database)
    assert await names(books) == ["first", "0115", "0116"]
    assert (await prune(), await places(books)) == (1, ["0116"])
    await books.assert_reconciled()


async def test_a_backup_stays_whole_and_nothing_queues_behind_it(books, use, prune, monkeypatch):
    await make_partitions(books.database)
    await books.post(use(output=1))
    await summed_ahead(books, prune)
    gave_way, give_way = asyncio.Semaphore(0), locks.give_way_to_long_readers

    async def noted(tx):
        try:
            await give_way(tx)
        except locks.TryAgainError:
            gave_way.release()
            raise

    for module in (sums, making):
        monkeypatch.setattr(module, "give_way_to_long_readers", noted)
    async with books.database.snapshot() as tx:
        snapshot = await Snapshot.of(tx)
        changes = asyncio.gather(prune(), make_partitions(books.database))
        for _ in range(2):
            await gave_way.acquire()
        await books.post(use(output=2))
        queued = "SELECT FROM pg_locks WHERE relation = 'usage_records'::regclass AND NOT granted"
        assert await sql(books, queued) == []
        chunks = [chunk async for chunk in snapshot.rows()]
    assert (await changes, snapshot.left_out) == ([1, None], [])
    await books.assert_reconciled()

    async def rows():
        for chunk in chunks:
            yield chunk

    # The backup has sums, which nothing watches after a restore.
    await sql(books, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    await books.do(load, snapshot.manifest, rows())
    await make_partitions(books.database)
    books.advance(days=1)
    assert await prune() == 1
    assert await reconcile(books.database) == Reconciliation(tenants=1, pruned_records=1)
    assert await sql(books, "SELECT * FROM partition_sums") == []


async def test_it_all_works_through_pgbouncer(books, use, postgres, missing, tmp_path):
    if not programs.pgbouncer_program():
        missing("PgBouncer", "apt-get install pgbouncer, or brew install pgbouncer")
    with programs.running_pgbouncer(postgres) as port:
        pooled = Books(books.url.replace(f":{postgres.port}/", f":{port}/"))
        await make_partitions(pooled.database)
        await pooled.post(use(output=1))
        pooled.advance(days=2)
        assert (await prune_records(pooled.database, DAY, tmp_path)).records == 1
        assert (await names(pooled), await sql(pooled, "SHOW lock_timeout")) == (["0116"], [("0",)])
        await pooled.database.close()


async def step_without_a_scan_under_a_lock(books, table):
    """One step of making partitions, as by a job that is then cut off."""
    scans = text(f"SELECT pg_stat_get_xact_numscans('{table}'::regclass)")
    locks = text("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND mode ~ 'AccessExclusive'")
    async with books.database.write() as tx:
        await tx.connection.execute(text("SET LOCAL enable_seqscan = off"))  # as for a large table
        earlier = await tx.scalar_one(scans)
        await making._take_a_step(tx)
        assert await tx.scalar_one(scans) == earlier or not await tx.scalar_one(locks)


async def test_partitions_resume_beside_a_large_default_one(books, use, monkeypatch):
    await make_partitions(books.database)
    books.advance(days=5)
    monkeypatch.setattr(making, "MOST_SCANNED_BYTES", 0)
    monkeypatch.setattr(making, "AHEAD", 2 * DAY)
    await books.post(use(output=1), use(books.now + 3 * DAY, output=1))
    await step_without_a_scan_under_a_lock(books, "usage_records_default")
    with pytest.raises(StoreError, match="a record waits"):
        await books.post(waiting := use(books.now + 2 * DAY, output=1))
    books.advance(days=1)  # too late for that day
    for _ in range(4):
        await step_without_a_scan_under_a_lock(books, "usage_records_default")
    await books.post(waiting, use(books.now + 2 * DAY + MOMENT, output=1))
    assert await places(books) == ["default"] * 3 + ["0123"]
    await books.assert_reconciled()


async def test_a_snapshot_that_has_lost_a_partition_takes_it_as_pruned(books, use, prune):
    await make_partitions(books.database)
    await books.post(use(output=1))
    books.advance(days=2)
    async with books.database.snapshot() as tx:
        await tx.connection.execute(text("SELECT FROM tenants"))
        assert await prune() == 1
        horizon = await horizon_if_pruned(tx, None, None, None)
        assert horizon == MIDNIGHT + timedelta(minutes=15)
        assert await horizon_if_pruned(tx, None, horizon, None) is None


async def unpartitioned(url):
    books = Books(url)
    await migrations.upgrade(books.database, "0034")
    await sql(books, "CREATE SEQUENCE commit_wait")  # so that today's code can post
    return books


async def test_a_large_old_table_is_not_copied_or_read_under_a_lock(new_database_url, tmp_path, monkeypatch):
    books = await unpartitioned(new_database_url())
    caller, price = await books.caller(), await books.price()
    await books.post(old := books.record(caller, price, output=1))
    await sql(books, "GRANT SELECT ON usage_records TO PUBLIC")
    parts = """SELECT oid, relfilenode::int FROM pg_class WHERE oid = {0} OR oid IN (
        SELECT indexrelid FROM pg_index WHERE indrelid = {0})
        UNION ALL SELECT oid, 0 FROM pg_constraint WHERE conrelid = {0} ORDER BY 1"""
    before = await sql(books, parts.format("'usage_records'::regclass"))

    async def scans(tx):
        return await tx.scalar_one(text(f"SELECT pg_stat_get_xact_numscans({before[0][0]})"))

    async with books.database.write() as tx:
        earlier = await scans(tx)
        await migrations.upgrade_locked(tx)
        assert await scans(tx) == earlier
    assert await sql(books, "SELECT has_table_privilege('public', 'usage_records', 'SELECT')") == [(True,)]

    # The service stops for longer than the end is ahead.
    monkeypatch.setattr(making, "MOST_SCANNED_BYTES", 0)
    await step_without_a_scan_under_a_lock(books, "usage_records_first")
    books.advance(days=10)
    with pytest.raises(StoreError, match="a record waits"):  # so it is spooled, and not set aside
        await books.post(waiting := books.record(caller, price, output=2))
    for _ in range(4):
        assert (await books.do(list_partitions))[0].end == NO_END
        await step_without_a_scan_under_a_lock(books, "usage_records_first")
        await books.post(old, waiting)
    assert (await books.do(list_partitions))[0].end == MIDNIGHT + 11 * DAY
    assert await sql(books, parts.format("'usage_records_first'::regclass")) == before

    assert (await prune_records(books.database, DAY, tmp_path)).records == 1
    books.advance(days=3)
    assert ((await prune_records(books.database, DAY, tmp_path)).records, await names(books)) == (1, [])
    await books.assert_reconciled()
    await books.database.close()


async def test_the_migration_lets_commits_pass_while_it_waits_for_a_reader(new_database_url):
    books = await unpartitioned(new_database_url())
    caller, price = await books.caller(), await books.price()
    async with await psycopg.AsyncConnection.connect(books.url) as reader:
        await reader.execute("SELECT FROM usage_records")
        upgrade = asyncio.create_task(migrations.upgrade(books.database))
        waits = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
        while not upgrade.done() and not await sql(books, waits):
            await books.post(books.record(caller, price, output=1))
        await books.post(books.record(caller, price, output=1))
        assert not upgrade.done()
    await upgrade
    await books.post(books.record(caller, price, output=1))  # by the plan that was prepared before
    assert set(await places(books)) == {"first"}
    await books.assert_reconciled()
    await books.database.close()
