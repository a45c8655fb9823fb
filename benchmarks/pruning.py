"""Prunes a day of records, and one of ten times as many, by partition and row by row, on PostgreSQL.

It also times the sums that a worker makes before the drop, and the longest wait of a write during the
migration. Exits 1 if the larger day takes over twice as long to drop, or a write waits for over a second.
"""

import asyncio
import statistics
import tempfile
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import psycopg
from sqlalchemy import text

from benchmarks.records import MODEL, fill
from harness.programs import running_postgres
from saltgate import migrations
from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.partitions.catalog import DAY
from saltgate.billing.metering.partitions.dropping import sum_ahead
from saltgate.billing.metering.partitions.making import make_partitions
from saltgate.billing.metering.pruning import prune_records
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice, Rates
from saltgate.billing.prices.service import create_price

TENANTS, DAYS = 20, 3
MOST_RATIO, MOST_WAIT_SECONDS = 2, 1
START = datetime(2026, 6, 1, tzinfo=UTC)
UNPARTITIONED = "0034"  # the last format with one table
DROP, WAIT = "Pruning a day: dropping its partition", "The longest write during the migration"

_WRITE = """
WITH charged AS (UPDATE tenants SET spent = spent WHERE id = %(tenant)s)
INSERT INTO usage_records (id, tenant_id, key_id, model, route, status, tier, tokens, price_id, cost,
    currency, billing_epoch, created_at, finished_at)
VALUES (%(id)s, %(tenant)s, %(key)s, '', '', 'completed', 'default', '{}', %(price)s, 0, 'USD', 0, %(at)s,
    %(at)s)
"""
_DIFFERENCE = text("""
SELECT (SELECT sum(quantity) FROM usage_rollups) - (SELECT sum(quantity) FROM pruned_usage)
""")


@dataclass
class Installation:
    url: str
    now: datetime = START

    def __post_init__(self) -> None:
        self.database = Database(self.url, lambda: self.now)

    async def fill(self, records_a_day: int, days: int) -> None:
        async with self.database.write() as tx:
            self.price = await create_price(tx, NewPrice(MODEL, Rates(Amount(1), Amount(5), Amount("0.1"))))
            tenants = [await create_tenant(tx, NewTenant("Tenant")) for _ in range(TENANTS)]
            self.keys = {one.id: (await issue_key(tx, one.id, NewKey())).id for one in tenants}
        await fill(self.url, records_a_day * days, self.keys, self.price.id, START, days * DAY)

    async def prune(self, expected: int) -> None:
        with tempfile.TemporaryDirectory() as spool_folder:
            pruned = await prune_records(self.database, DAY, Path(spool_folder))
        if abs(pruned.records - expected) > 1:  # the fill may round one across midnight
            raise SystemExit(f"{pruned.records} records were pruned, not {expected}")

    async def check_and_close(self) -> None:
        async with self.database.read() as tx:
            if await tx.scalar_one(_DIFFERENCE) != 0:
                raise SystemExit("the pruned records do not come to their rollups")
        await self.database.close()

    def longest_write(self, is_over: threading.Event) -> float:
        (tenant, key), longest = next(iter(self.keys.items())), 0.0
        values = {"tenant": tenant, "key": key, "price": self.price.id, "at": self.now}
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute("SET synchronous_commit = off")  # so that the wait is for locks
            while not is_over.wait(0.002):
                began = time.perf_counter()
                connection.execute(_WRITE, values | {"id": new_id("req", self.now)})
                longest = max(longest, time.perf_counter() - began)
        return longest


async def seconds_of(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def by_partition(installation: Installation, records: int) -> dict[str, float]:
    await migrations.upgrade(installation.database)
    await make_partitions(installation.database)
    await installation.fill(records, DAYS)
    installation.now = START + DAY + timedelta(hours=12)
    await installation.prune(0)
    sums, drops = [], []
    for _ in range(DAYS):
        sums.append(await seconds_of(sum_ahead(installation.database)))
        installation.now += DAY
        drops.append(await seconds_of(installation.prune(records)))
    await installation.check_and_close()
    return {DROP: statistics.median(drops), "Summing it, the day before": statistics.median(sums)}


async def from_one_table(installation: Installation, records: int) -> dict[str, float]:
    """The old table's records are deleted as all were before there were partitions."""
    await migrations.upgrade(installation.database, UNPARTITIONED)
    await installation.fill(records, 1)
    installation.now = START + 2 * DAY
    with ThreadPoolExecutor() as threads:
        longest = threads.submit(installation.longest_write, is_over := threading.Event())
        try:
            await migrations.upgrade(installation.database)
            await make_partitions(installation.database)
        finally:
            is_over.set()
    deletion = await seconds_of(installation.prune(records))
    await installation.check_and_close()
    return {"Pruning a day: row by row": deletion, WAIT: longest.result()}


@click.command(help=__doc__)
@click.option(
    "--records", type=click.IntRange(1000, 10**7), default=50_000, show_default=True, help="Of the smaller."
)
def main(records: int) -> None:
    with running_postgres() as postgres:
        small, large = (
            asyncio.run(by_partition(Installation(postgres.new_database()), size))
            | asyncio.run(from_one_table(Installation(postgres.new_database()), size))
            for size in (records, 10 * records)
        )
    print(f"{'Records a day':40} {records:12,} {10 * records:12,}")
    for name in small:
        ratio = large[name] / small[name]
        print(f"{name:40} {small[name] * 1000:9,.0f} ms {large[name] * 1000:9,.0f} ms  ratio {ratio:.2f}")
    raise SystemExit(large[DROP] > MOST_RATIO * small[DROP] or large[WAIT] > MOST_WAIT_SECONDS)


if __name__ == "__main__":
    main()
