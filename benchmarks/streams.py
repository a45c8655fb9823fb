"""One worker's memory with 2,000 open streams, and over 20,000 short ones. Exits 1 if a target is missed."""

import asyncio
import resource
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import click

from benchmarks import servers
from benchmarks.overhead import LIMITS, MODEL
from harness.programs import running_postgres, running_redis, wait_for

OPEN_STREAMS = 2000
OPEN_SECONDS = 30
MOST_MEGABYTES = 400
ROUNDS, STREAMS_A_ROUND = 10, 2000
MOST_GROWTH = 1.05  # over the second half of the rounds

_PROMPT = [{"role": "user", "content": "Tell me about the sea. " * 180}]  # about 4 kB


async def stream(
    session: aiohttp.ClientSession, tenant: servers.Endpoint, tokens: int | None, *, leave: bool
) -> None:
    """With `tokens`, one arrives each second. Without, the reply comes at once."""
    body = {
        "model": MODEL,
        "messages": _PROMPT,
        "stream": True,
        "max_tokens": tokens,
        "ignore_eos": bool(tokens),
    }
    headers = {"authorization": f"Bearer {tenant.key}"}
    async with session.post(f"{tenant.url}/v1/chat/completions", json=body, headers=headers) as response:
        response.raise_for_status()
        if not leave and b'"cost"' not in await response.read():
            raise SystemExit("a stream did not finish")


async def hold_open(gateway: servers.Saltgate, tenant: servers.Endpoint) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        streams = asyncio.gather(
            *(stream(session, tenant, OPEN_SECONDS, leave=False) for _ in range(OPEN_STREAMS))
        )
        await asyncio.to_thread(wait_for, lambda: gateway.metric("saltgate_running_requests") == OPEN_STREAMS)
        await streams


async def churn(tenant: servers.Endpoint) -> None:
    """A tenth of the clients leave a stream that would have run for ten minutes."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=64)) as session:
        leaving = (number % 10 == 0 for number in range(STREAMS_A_ROUND))
        await asyncio.gather(
            *(stream(session, tenant, 600 if leave else None, leave=leave) for leave in leaving)
        )


def megabytes(pid: int, field: str) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def start(
    stack: ExitStack, upstream: servers.Endpoint, stores: list[str]
) -> tuple[servers.Saltgate, servers.Endpoint, int]:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    gateway = stack.enter_context(
        servers.saltgate(scratch, "--upstream", f"{MODEL}={upstream.url}/v1", *stores)
    )
    [worker] = gateway.workers()
    return gateway, gateway.new_tenant(credit="1000000", **LIMITS)[1], worker.pid


@click.command(help=__doc__)
def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as shared:
        upstream = shared.enter_context(
            servers.mock_upstream(Path(shared.enter_context(tempfile.TemporaryDirectory())))
        )
        database_url = shared.enter_context(running_postgres()).new_database()
        stores = ["--database-url", database_url, "--redis-url", shared.enter_context(running_redis()).url]
        with ExitStack() as stack:
            gateway, tenant, pid = start(stack, upstream, stores)
            idle = megabytes(pid, "VmRSS")
            asyncio.run(hold_open(gateway, tenant))
            peak = megabytes(pid, "VmHWM")
            print(f"Idle: {idle:.0f} MB. Peak with {OPEN_STREAMS} open streams: {peak:.0f} MB.")
        with ExitStack() as stack:
            gateway, tenant, pid = start(stack, upstream, stores)
            time.sleep(1)
            idle_tasks, sizes = gateway.metric("saltgate_tasks"), []
            for _ in range(ROUNDS):
                asyncio.run(churn(tenant))
                sizes.append(megabytes(pid, "VmRSS"))
            print(f"MB after each {STREAMS_A_ROUND} streams:", *(f"{size:.0f}" for size in sizes))
            wait_for(
                lambda: gateway.metric("saltgate_running_requests") == gateway.metric("saltgate_holds") == 0
            )
            wait_for(lambda: gateway.metric("saltgate_tasks") <= idle_tasks)
            print("Requests, holds and tasks are back where they were.")
    raise SystemExit(peak >= MOST_MEGABYTES or sizes[-1] > sizes[ROUNDS // 2 - 1] * MOST_GROWTH)


if __name__ == "__main__":
    main()
