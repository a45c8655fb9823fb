"""Group commits from many connections while each flush is slow: for one tenant, and for a tenant each.

It exits 1 if one tenant gets less than half the commits a second that many do.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click
import msgspec
import psutil

from harness.programs import Postgres, running_postgres
from saltgate import migrations
from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.schemas import Posting, UsageRecord
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.operations.reconcile import reconcile
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import create_price
from saltgate.billing.prices.tokens import Tokens

TARGET = 0.5

_PRICE = {"model": "mock", "per_million": {"input": "1", "output": "1", "cache_read": "1"}}
_WARM_UP_COMMITS = 8


class Load(msgspec.Struct, frozen=True):
    tenants: int
    connections: int
    records: int
    seconds: float


class Result(msgspec.Struct, frozen=True):
    """`worker_us` and `server_us` are the processor time for a commit."""

    per_second: float
    median_ms: float
    p99_ms: float
    worker_us: float
    server_us: float


async def _a_record_for_each_tenant(database: Database, tenants: int) -> list[UsageRecord]:
    await migrations.upgrade(database)
    async with database.write() as tx:
        price = await create_price(tx, msgspec.convert(_PRICE, NewPrice, dec_hook=decode_amount))
        made = [await create_tenant(tx, NewTenant(f"Tenant {number}", "USD")) for number in range(tenants)]
        keys = [await issue_key(tx, tenant.id, NewKey()) for tenant in made]
    return [
        UsageRecord(
            id="",
            tenant_id=key.tenant_id,
            key_id=key.id,
            model=price.model,
            route="/v1/chat/completions",
            status="completed",
            tokens=Tokens(uncached=100, output=10),
            price_id=price.id,
            cost=Amount("0.00011"),
            currency="USD",
            created_at=tx.now,
            finished_at=tx.now,
        )
        for key in keys
    ]


def _cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(one.cpu_times()[:4]) for one in (server, *server.children()))


async def _measure(url: str, server: psutil.Process, load: Load) -> Result:
    databases = [Database(url, statement_seconds=30) for _ in range(load.connections)]
    records = await _a_record_for_each_tenant(databases[0], load.tenants)

    async def commit(number: int) -> float:
        database, record = databases[number], records[number % load.tenants]
        ids = [new_id("req", database.clock()) for _ in range(load.records)]
        postings, began = [Posting(msgspec.structs.replace(record, id=one)) for one in ids], time.monotonic()
        await commit_usage(database, postings)
        return (time.monotonic() - began) * 1000

    async def keep_committing(number: int) -> None:
        while time.monotonic() < start + load.seconds:
            latencies.append(await commit(number))

    for _ in range(_WARM_UP_COMMITS):
        await asyncio.gather(*map(commit, range(load.connections)))
    latencies: list[float] = []
    start, before = time.monotonic(), (time.process_time(), _cpu_seconds(server))
    await asyncio.gather(*map(keep_committing, range(load.connections)))
    seconds, after = time.monotonic() - start, (time.process_time(), _cpu_seconds(server))
    if differences := (await reconcile(databases[0])).differences:
        raise SystemExit(f"The books do not add up: {differences}")
    for database in databases:
        await database.close()
    cpu = [(end - begin) / len(latencies) * 1e6 for begin, end in zip(before, after, strict=True)]
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return Result(len(latencies) / seconds, percentiles[49], percentiles[98], *cpu)


def _run(python: Path, server: Postgres, load: Load) -> Result:
    """In a process of that installation's, which takes only the benchmark from this folder."""
    job = msgspec.json.encode([server.new_database(), server.process.pid, load]).decode()
    command = [str(python), "-m", "benchmarks.commits", "--job", job]
    return msgspec.json.decode(subprocess.check_output(command, cwd=Path(__file__).parents[1]), type=Result)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--connections", type=click.IntRange(1, 400), default=32)
@click.option("--records", type=click.IntRange(1, 1000), default=1, help="In each commit.")
@click.option("--flush-ms", type=click.FloatRange(0, 100), default=5.0, help="Added to each flush.")
@click.option("--seconds", type=click.FloatRange(1), default=5.0, help="For each row.")
@click.option("--baseline", type=click.Path(exists=True, path_type=Path), help="Another release's python.")
@click.option("--job", hidden=True)
def main(
    *, connections: int, records: int, flush_ms: float, seconds: float, baseline: Path | None, job: str | None
) -> None:
    if job:
        url, process_id, load = msgspec.json.decode(job, type=tuple[str, int, Load])
        click.echo(msgspec.json.encode(asyncio.run(_measure(url, psutil.Process(process_id), load))))
        return
    pythons = {"this": Path(sys.executable)} | ({"baseline": baseline.absolute()} if baseline else {})
    slow_flush = {"commit_delay": round(flush_ms * 1000), "commit_siblings": 0}
    rates = {}
    click.echo("| Code | Tenants | Commits a second | Median, ms | p99, ms | Worker, µs | PostgreSQL, µs |")
    click.echo("|---" * 7 + "|")
    with running_postgres(None, max_connections=2 * connections + 20, **slow_flush) as server:
        for name, python in pythons.items():
            for tenants in sorted({1, connections}):
                result = _run(python, server, Load(tenants, connections, records, seconds))
                rates[name, tenants] = result.per_second
                figures = " | ".join(f"{one:,.1f}" for one in msgspec.structs.astuple(result))
                click.echo(f"| {name} | {tenants} | {figures} |")
    share = rates["this", 1] / rates["this", connections]
    click.echo(f"\nOne tenant gets {share:.2f} of the rate of many. The target is {TARGET}.")
    if baseline:
        click.echo(
            f"That is {rates['this', 1] / rates['baseline', 1]:.1f} times the baseline's rate for one."
        )
    sys.exit(share < TARGET)


if __name__ == "__main__":
    main()
