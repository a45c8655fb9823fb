"""Queries over 10 million records beside the same over 1 million. Exits 1 if any takes twice as long."""

import asyncio
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import httpx

from benchmarks import servers
from benchmarks.records import MODEL, fill
from harness.programs import running_postgres

TENANTS = 20
MOST_RATIO = 2
START, SPAN = datetime(2026, 6, 1, tzinfo=UTC), timedelta(days=30)


def installation(
    stack: ExitStack, database_url: str, upstream: servers.Endpoint, records: int
) -> tuple[httpx.Client, dict[str, str]]:
    """A server with that many records, and the queries to time."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    arguments = ["--upstream", f"{MODEL}={upstream.url}/v1", "--database-url", database_url]
    gateway = stack.enter_context(servers.saltgate(scratch, *arguments))
    *tenant_ids, silent_id = (gateway.new_tenant()[0] for _ in range(TENANTS + 1))
    keys = {one: gateway.admin("GET", f"/tenants/{one}/keys")["data"][0]["id"] for one in tenant_ids}
    asyncio.run(
        fill(database_url, records, keys, gateway.admin("GET", "/prices")["data"][0]["id"], START, SPAN)
    )

    month = f"from={START:%F}&to={START + SPAN:%F}"
    if (counted := gateway.admin("GET", f"/usage?{month}")["totals"]["requests"]) != records:
        raise SystemExit(f"the month has {counted} requests, not {records}")
    middle = f"req_{int((START + SPAN / 2).timestamp()) * 10**6:014x}{0:014x}"
    queries = {
        "A month's usage, one tenant": f"/usage?{month}&tenant_id={tenant_ids[0]}",
        "A month's usage, all tenants": f"/usage?{month}",
        "Newest 100 requests": "/requests",
        "Newest 100, one tenant": f"/requests?tenant_id={tenant_ids[0]}",
        "100 from mid-month, one tenant": f"/requests?tenant_id={tenant_ids[0]}&cursor={middle}",
        "A tenant that has none": f"/requests?tenant_id={silent_id}",
    }
    headers = {"authorization": f"Bearer {gateway.admin_key}"}
    client = httpx.Client(base_url=f"{gateway.url}/admin/v1", headers=headers, timeout=120, trust_env=False)
    return stack.enter_context(client), queries


@click.command(help=__doc__)
@click.option(
    "--records", type=click.IntRange(1000, 10**7), default=10**6, show_default=True, help="Of the smaller."
)
@click.option("--rounds", type=click.IntRange(1, 100), default=11, show_default=True)
def main(records: int, rounds: int) -> None:
    with ExitStack() as stack:
        postgres = stack.enter_context(running_postgres())
        upstream = stack.enter_context(
            servers.mock_upstream(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        )
        sizes = [
            installation(stack, postgres.new_database(), upstream, size) for size in (records, 10 * records)
        ]
        ratios = []
        for name in sizes[0][1]:
            # They take turns, so that noise on the machine falls on both alike.
            times: tuple[list[float], ...] = ([], [])
            for _ in range(rounds):
                for (client, queries), taken in zip(sizes, times, strict=True):
                    began = time.perf_counter()
                    client.get(queries[name]).raise_for_status()
                    taken.append((time.perf_counter() - began) * 1000)
            small, large = map(statistics.median, times)
            ratios.append(large / small)
            print(
                f"{name:32} {small:7.1f} ms  {large:7.1f} ms with ten times as many  ratio {ratios[-1]:.2f}"
            )
    raise SystemExit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
