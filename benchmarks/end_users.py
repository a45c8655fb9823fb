"""A tenant's Usage page with a million end users in last month. Exits 1 if a view takes a second."""

import asyncio
import re
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import httpx
import msgspec
from sqlalchemy import Column, Integer, MetaData, Table, text

from benchmarks import servers
from harness.programs import running_postgres
from saltgate import migrations
from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.billing.core.amounts import decode_amount
from saltgate.billing.core.clock import QUARTER_HOUR
from saltgate.billing.core.months import Calendar, Month
from saltgate.billing.core.store.columns import TimeColumn
from saltgate.billing.core.store.database import Database
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import create_price
from saltgate.billing.users.schemas import NewUser
from saltgate.billing.users.service import invite_user

MODEL = "mock"
TARGET_SECONDS = 1.0
REGULARS = 100

_PRICE = {"model": MODEL, "per_million": {"input": "1", "output": "1", "cache_read": "1"}}
_PASSWORD = "a password for the benchmark"
_QUARTERS = Table(
    "quarters",
    MetaData(),
    Column("number", Integer, primary_key=True),
    Column("start", TimeColumn),
    prefixes=["TEMPORARY"],
)

# Each end user makes one request, but for the regulars, who make one every hour. The page reads only sums,
# so there are no records. A token costs a millionth.
_FILL = (
    """CREATE TEMPORARY TABLE made AS
    WITH RECURSIVE users (n) AS (SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1 FROM users WHERE n < {last})
    SELECT 'user-' || (100000000 + n) AS name, start, 1 + n * 7 % 1000 AS tokens
    FROM users JOIN quarters ON number = n * 7919 % {quarters} WHERE n >= {regulars}
    UNION ALL
    SELECT 'user-' || (100000000 + n), start, 1 + n
    FROM (SELECT n FROM users WHERE n < {regulars}) AS regulars JOIN quarters ON number % 4 = n % 4""",
    """INSERT INTO attributed_usage
        (tenant_id, kind, name, start, key_id, model, tier, price_id, meter, ttl, quantity, cost)
    SELECT '{tenant}', 'end_user', name, start, '{key}', '{model}', 'default', '{price}', meter, '',
        CASE meter WHEN 'request' THEN requests ELSE tokens END,
        CAST(CASE meter WHEN 'request' THEN (2 * tokens) || 'e-6' ELSE '0' END AS {amount})
    FROM (
        SELECT '' AS name, start, count(*) AS requests, sum(tokens) AS tokens FROM made GROUP BY start
        UNION ALL SELECT name, start, 1, tokens FROM made
    ) AS sums
    CROSS JOIN (SELECT 'output' AS meter UNION ALL SELECT 'request' UNION ALL SELECT 'uncached') AS meters""",
    """INSERT INTO usage_rollups
        (tenant_id, start, billing_epoch, key_id, model, tier, price_id, meter, ttl, quantity)
    SELECT tenant_id, start, 0, key_id, model, tier, price_id, meter, ttl, quantity FROM attributed_usage
    WHERE tenant_id = '{tenant}' AND kind = 'end_user' AND name = ''""",
    """INSERT INTO attributed_spending (tenant_id, kind, month, name, spent, weight)
    SELECT '{tenant}', 'end_user', '{month}', name, CAST((2 * sum(tokens)) || 'e-6' AS {amount}),
        2e-6 * sum(tokens)
    FROM made GROUP BY name""",
    """INSERT INTO name_counts (tenant_id, kind, month, names, most)
    VALUES ('{tenant}', 'end_user', '{month}', {last} + 1, {last} + 1)""",
)


async def fill(database_url: str, month: Month, end_users: int) -> str:
    """Make a tenant with that many end users, and return the token of its owner's link."""
    database = Database(database_url)
    await migrations.upgrade(database)
    async with database.write() as tx:
        tenant = await create_tenant(tx, NewTenant("Benchmark", "USD"))
        key = await issue_key(tx, tenant.id, NewKey())
        price = await create_price(tx, msgspec.convert(_PRICE, NewPrice, dec_hook=decode_amount))
        link = await invite_user(tx, NewUser(email="owner@example.com", role="owner", tenant_id=tenant.id))
        quarters = (month.end - month.start) // QUARTER_HOUR
        await tx.connection.run_sync(_QUARTERS.create)
        starts = [{"number": one, "start": month.start + one * QUARTER_HOUR} for one in range(quarters)]
        await tx.connection.execute(_QUARTERS.insert(), starts)
        values = {"tenant": tenant.id, "key": key.id, "model": MODEL, "price": price.id, "month": month.name}
        values["amount"] = "numeric" if tx.is_postgresql else "text"
        if tx.is_postgresql:
            await tx.connection.execute(text("SET LOCAL session_replication_role = replica"))  # no checks
        else:
            await tx.connection.execute(text("PRAGMA cache_size = -1000000"))  # a gigabyte, for the indexes
        for statement in _FILL:
            sql = statement.format(last=end_users - 1, quarters=quarters, regulars=REGULARS, **values)
            await tx.connection.execute(text(sql))
        if tx.is_postgresql:
            await tx.connection.execute(text("ANALYZE"))
    await database.close()
    assert link.token
    return link.token


def views_of(month: Month) -> dict[str, tuple[str, str]]:
    """Each view's query, and something that its page must show."""

    def days(first: int, last: int) -> str:
        return f"from={month.start + timedelta(first):%F}&through={month.start + timedelta(last):%F}"

    whole, dearest = days(0, (month.end - month.start).days - 1), f"user-{10**8 + REGULARS - 1}"
    return {
        "By model": (whole, MODEL),
        "By end user": (f"{whole}&group_by=end_user", dearest),
        "By end user, a week": (f"{days(7, 13)}&group_by=end_user", dearest),
        "By end user, a day": (f"{days(7, 7)}&group_by=end_user", dearest),
        "One end user": (f"{whole}&end_user={dearest}", MODEL),
    }


def is_fast(scratch: Path, database_url: str, end_users: int, rounds: int) -> bool:
    month = Calendar().month_before(Calendar().month_of(datetime.now(UTC)))
    token = asyncio.run(fill(database_url, month, end_users))
    with (
        servers.mock_upstream(scratch) as upstream,
        servers.saltgate(
            scratch, "--upstream", f"{MODEL}={upstream.url}/v1", "--database-url", database_url
        ) as gateway,
        httpx.Client(base_url=f"{gateway.url}/console", timeout=120, trust_env=False) as portal,
    ):
        [csrf] = re.findall(r'name="csrf" value="([^"]+)"', portal.get(f"/join/{token}").text)
        portal.post(f"/join/{token}", data={"csrf": csrf, "password": _PASSWORD, "again": _PASSWORD})
        medians = []
        for name, (query, expected) in views_of(month).items():
            seconds = []
            for _ in range(rounds):
                began, page = time.perf_counter(), portal.get(f"/usage?{query}").raise_for_status()
                seconds.append(time.perf_counter() - began)
                if f"<bdi>{expected}</bdi>" not in page.text:
                    raise SystemExit(f"{name} has no row for {expected}")
            medians.append(statistics.median(seconds))
            print(f"  {name:22} {medians[-1]:6.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
    return max(medians) < TARGET_SECONDS


@click.command(help=__doc__)
@click.option("--end-users", type=click.IntRange(1000, 2 * 10**6), default=10**6, show_default=True)
@click.option("--rounds", type=click.IntRange(1, 50), default=5, show_default=True)
@click.option("--only", type=click.Choice(["postgresql", "sqlite"]), help="[default: both]")
def main(end_users: int, rounds: int, only: str | None) -> None:
    is_met = True
    if only != "sqlite":
        print("PostgreSQL")
        with tempfile.TemporaryDirectory() as folder, running_postgres() as postgres:
            is_met &= is_fast(Path(folder), postgres.new_database(), end_users, rounds)
    if only != "postgresql":
        print("SQLite")
        with tempfile.TemporaryDirectory() as folder:
            is_met &= is_fast(Path(folder), f"sqlite:///{folder}/saltgate.db", end_users, rounds)
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
