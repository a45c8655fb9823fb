"""Chat on SQLite while the server closes a month for 2,000 tenants, against chat alone.

A twin with the same books has nothing to close. They take turns, so other load on the machine slows both.
The upstream answers at once, so a chat is nearly all gateway and commit, and no model's time hides a delay.
Exits 1 if the mean, the median or the 95th percentile doubles, or if closing makes no progress.
"""

import asyncio
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import click
import httpx
from sqlalchemy import func, select

from benchmarks import servers
from saltgate import migrations
from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.plans import NewPlan, create_plan
from saltgate.billing.accounts.schemas import ApiKey, NewKey, NewTenant
from saltgate.billing.accounts.settings import BillingSettingsChange, PartyChange
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.invoices.closing import GRACE
from saltgate.billing.invoices.periods import closed_periods
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.metering.schemas import Posting, UsageRecord
from saltgate.billing.metering.service import post_usage
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice, Price, Rates
from saltgate.billing.prices.service import create_price
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage

MODEL = "mock"
DAYS_OF_USE = 10
MOST_RATIO = 2
MOST_SECONDS_TO_BEGIN = 60

MONTH = Calendar().month_before(Calendar().month_of(system_clock() - GRACE))
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 10}
FIGURES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.mean,
    "median": statistics.median,
    "p95": lambda times: statistics.quantiles(times, n=20)[-1],
}


async def fill(url: str, tenant_count: int) -> None:
    """Tenants with a plan, tax and last month's usage. That month is marked as closed, until it is wanted."""
    database = Database(url, lambda: MONTH.start)
    await migrations.upgrade(database)
    async with database.write() as tx:
        await update_settings(tx, BillingSettingsChange(seller=PartyChange("Seller")))
        price = await create_price(tx, NewPrice(MODEL, Rates(Amount(1), Amount(5), Amount("0.1"))))
        plan = await create_plan(tx, NewPlan("Team", monthly_fee=Amount(10)))
        new = NewTenant("Tenant", plan_id=plan.id, tax_percent=Amount(25))
        keys = [await issue_key(tx, (await create_tenant(tx, new)).id, NewKey()) for _ in range(tenant_count)]
        await post_usage(tx, [use(key, price, day) for key in keys for day in range(DAYS_OF_USE)])
        closed = [{"tenant_id": key.tenant_id, "closed_until": MONTH.end} for key in keys]
        await tx.connection.execute(closed_periods.insert(), closed)
    await database.close()


def use(key: ApiKey, price: Price, day: int) -> Posting:
    at, tokens = MONTH.start + timedelta(days=day), Tokens(104_000, 896_000, output=10_000)
    record = UsageRecord(
        id=new_id("req", at),
        tenant_id=key.tenant_id,
        key_id=key.id,
        model=MODEL,
        route="/v1/chat/completions",
        status="completed",
        tokens=tokens,
        price_id=price.id,
        cost=price.rates("default").cost(Usage.of(tokens)),
        currency=price.currency,
        created_at=at,
        finished_at=at,
    )
    return Posting(record)


async def chat_for(seconds: float, client: httpx.AsyncClient) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        (await client.post("/v1/chat/completions", json=CHAT)).raise_for_status()
        times.append(time.perf_counter() - began)
    return times


async def invoice_count(database: Database) -> int:
    async with database.read() as tx:
        return await tx.connection.scalar(select(func.count()).select_from(invoices)) or 0


async def measure(
    database: Database, closing: httpx.AsyncClient, twin: httpx.AsyncClient, tenant_count: int, seconds: int
) -> bool:
    for client in (closing, twin):
        await chat_for(2, client)
    async with database.write() as tx:
        await tx.connection.execute(closed_periods.delete())
    async with asyncio.timeout(MOST_SECONDS_TO_BEGIN):
        while not (before := await invoice_count(database)):
            await chat_for(0.5, closing)
    alone, beside = [], []
    for _ in range(seconds):
        alone += await chat_for(1, twin)
        beside += await chat_for(1, closing)
    if (after := await invoice_count(database)) == tenant_count:
        raise SystemExit("the month closed before the chats ended; give more --tenants or fewer --seconds")
    if after == before:
        raise SystemExit("the chats kept the month from closing")
    minutes = tenant_count / (after - before) * 2 * seconds / 60
    print(f"{after - before:,} invoices meanwhile, at which rate {tenant_count:,} take {minutes:.0f} minutes")

    ratios = {name: figure(beside) / figure(alone) for name, figure in FIGURES.items()}
    print(f"Longest chat: {max(alone) * 1000:.0f} ms alone, and {max(beside) * 1000:.0f} ms while closing")
    for name, figure in FIGURES.items():
        both = f"{figure(alone) * 1000:5.1f} ms alone, {figure(beside) * 1000:5.1f} ms while closing"
        print(f"Chat, {name:6}: {both}: {ratios[name]:.2f} times")
    return max(ratios.values()) < MOST_RATIO


def client_of(endpoint: servers.Endpoint) -> httpx.AsyncClient:
    headers = {"authorization": f"Bearer {endpoint.key}"}
    return httpx.AsyncClient(base_url=endpoint.url, headers=headers, timeout=60, trust_env=False)


async def against(url: str, endpoints: list[servers.Endpoint], tenant_count: int, seconds: int) -> bool:
    database = Database(url)
    try:
        async with client_of(endpoints[0]) as closing, client_of(endpoints[1]) as twin:
            return await measure(database, closing, twin, tenant_count, seconds)
    finally:
        await database.close()


@click.command(help=__doc__)
@click.option("--tenants", type=click.IntRange(1), default=2000, show_default=True)
@click.option(
    "--seconds", type=click.IntRange(2), default=20, show_default=True, help="Of chat, for each figure."
)
def main(tenants: int, seconds: int) -> None:
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2)]
        upstream = stack.enter_context(servers.mock_upstream(folders[0]))
        urls = [f"sqlite:///{folder}/books.db" for folder in folders]
        asyncio.run(fill(urls[0], tenants))
        shutil.copy(folders[0] / "books.db", folders[1])
        serving = "--upstream", f"{MODEL}={upstream.url}/v1", "--database-url"
        endpoints = [
            stack.enter_context(servers.saltgate(folder, *serving, url)).new_tenant()[1]
            for folder, url in zip(folders, urls, strict=True)
        ]
        is_met = asyncio.run(against(urls[0], endpoints, tenants, seconds))
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
