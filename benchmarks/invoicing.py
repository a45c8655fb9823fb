"""Closing a month for 1,000 tenants, and exporting its 10 million records.

Exits 1 if ten times the records make closing half as slow again, or if an export takes 300 MB.
"""

import asyncio
import tempfile
import time
from datetime import datetime
from pathlib import Path

import click
import httpx
import pyarrow.parquet
from sqlalchemy import func, select

from benchmarks import servers
from benchmarks.records import MODEL, fill
from benchmarks.streams import megabytes
from harness.programs import running_postgres
from saltgate import migrations
from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.billing.accounts.settings import BillingSettingsChange, PartyChange
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, system_clock
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.invoices.closing import GRACE, close_months
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.service import create_starter_price

TENANTS = 1000
MOST_RATIO = 1.5
MOST_MEGABYTES = 300
COST_OF_A_RECORD = Amount("23.36")  # a million

MONTH = Calendar().month_before(Calendar().month_of(system_clock()))


async def close_a_month(url: str, records: int, quarters: int) -> float:
    """Each tenant is busy in that many quarters of an hour. Returns the seconds that closing took."""
    now: datetime = MONTH.start
    database = Database(url, lambda: now)
    await migrations.upgrade(database)
    async with database.write() as tx:
        await update_settings(tx, BillingSettingsChange(seller=PartyChange("Seller")))
        price = await create_starter_price(tx, MODEL)
        tenants = [await create_tenant(tx, NewTenant(f"Tenant {number}")) for number in range(TENANTS)]
        keys = {tenant.id: (await issue_key(tx, tenant.id, NewKey())).id for tenant in tenants}
    assert price
    await fill(url, records, keys, price.id, MONTH.start, quarters * QUARTER_HOUR)

    now, began = MONTH.end + GRACE, time.perf_counter()
    await close_months(database)
    seconds = time.perf_counter() - began
    async with database.read() as tx:
        made, rollups = (
            await tx.all(invoices, Invoice),
            await tx.connection.scalar(select(func.count()).select_from(usage_rollups)),
        )
    await database.close()
    if (len(made), Amount.sum(one.usage_cost for one in made)) != (
        TENANTS,
        COST_OF_A_RECORD.per_million(records),
    ):
        raise SystemExit("the invoices do not come to the records")
    print(f"Closing {records:>10,} records in {rollups:>9,} rollups: {seconds:5.1f} s")
    return seconds


def export(url: str, upstream: servers.Endpoint, file_format: str, records: int) -> float:
    """Over HTTP, from a new server. Returns the peak of its worker's memory."""
    arguments = "--upstream", f"{MODEL}={upstream.url}/v1", "--database-url", url
    with tempfile.TemporaryDirectory() as scratch, servers.saltgate(Path(scratch), *arguments) as gateway:
        [worker], file, lines, began = gateway.workers(), Path(scratch, "export"), 0, time.perf_counter()
        idle, address = (
            megabytes(worker.pid, "VmRSS"),
            f"{gateway.url}/admin/v1/exports/usage?format={file_format}",
        )
        headers = {"authorization": f"Bearer {gateway.admin_key}"}
        with (
            httpx.stream("GET", address, headers=headers, timeout=120, trust_env=False) as reply,
            file.open("wb") as out,
        ):
            for part in reply.raise_for_status().iter_raw():
                lines += part.count(b"\n")
                out.write(part if file_format == "parquet" else b"")
        seconds, peak = time.perf_counter() - began, megabytes(worker.pid, "VmHWM")
        rows = (
            pyarrow.parquet.read_metadata(file).num_rows
            if file_format == "parquet"
            else lines - (file_format != "jsonl")
        )
    if file_format != "focus" and rows != records:
        raise SystemExit(f"the {file_format} export has {rows:,} rows, not {records:,}")
    print(f"{file_format:7} {rows:>10,} rows: {seconds:4.0f} s, {peak:.0f} MB at peak, {idle:.0f} idle")
    return peak


@click.command(help=__doc__)
@click.option("--records", type=click.IntRange(10**6, 10**7), default=10**7, show_default=True)
def main(records: int) -> None:
    quarters = records // 40_000
    with running_postgres() as postgres, tempfile.TemporaryDirectory() as scratch:
        sizes = (records // 10, quarters // 4), (records // 10, quarters), (records, quarters)
        urls = [postgres.new_database() for _ in sizes]
        _, few, many = (asyncio.run(close_a_month(url, *size)) for url, size in zip(urls, sizes, strict=True))
        print(f"Ten times the records take {many / few:.2f} times as long.")
        with servers.mock_upstream(Path(scratch)) as upstream:
            peaks = [
                export(urls[-1], upstream, name, records) for name in ("csv", "jsonl", "parquet", "focus")
            ]
    raise SystemExit(many / few > MOST_RATIO or max(peaks) >= MOST_MEGABYTES)


if __name__ == "__main__":
    main()
