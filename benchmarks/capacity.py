"""What a request costs the gateway, PostgreSQL and Redis, in CPU time and in bytes. It has no target.

The engine is a tiny random model with SmolLM2's tokenizer, on Ray. Its own work is not counted.
"""

import asyncio
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import asyncpg
import click
import psutil

from benchmarks import on_ray, overhead, servers
from benchmarks.first_tokens import words
from benchmarks.timed_replies import STEADY, chat, new_session
from harness.checkpoints import SMOL_135M, write_checkpoint
from harness.network import restart_in_own_network
from saltgate.engine.checkpoints.checkpoint import Checkpoint

TENANTS, AT_ONCE = 20, 32
PREFIX_WORDS, QUESTION_WORDS = 900, 100

_ENGINE = "tiny"
_LIMITS = overhead.LIMITS | {"allowed_models": [overhead.MODEL, _ENGINE]}
_STORES = """
SELECT (SELECT count(*) FROM usage_records) AS requests,
    pg_total_relation_size('usage_records') AS "records, bytes",
    pg_database_size(current_database()) AS "database, bytes",
    pg_current_wal_lsn() - '0/0' AS "log, bytes"
"""


def write_tiny_model(folder: Path) -> Path:
    real = Checkpoint.locate(SMOL_135M, weights=False)
    sizes = {"vocab_size": real.read_json("config.json")["vocab_size"], "num_hidden_layers": 1}
    write_checkpoint(folder, generation={"eos_token_id": 2}, **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real.folder / name, folder)
    return folder


async def send(tenants: list[servers.Endpoint], count: int, *, leased: bool, reply_tokens: int) -> None:
    """Each tenant's prompts share a prefix, and end in a question that is new."""
    places, chance = asyncio.Semaphore(AT_ONCE), random.Random(time.time_ns())
    mark = {"cache_control": {"type": "ephemeral", "ttl": "5m"}} if leased else {}
    system = {"role": "system", "content": words(random.Random(0), PREFIX_WORDS), **mark}

    async def one(tenant: servers.Endpoint) -> int:
        async with places:
            messages = [system, {"role": "user", "content": words(chance, QUESTION_WORDS)}]
            fields = {"model": _ENGINE, "messages": messages, "max_tokens": reply_tokens, **STEADY}
            reply = await chat(session, tenant, prompt_cache_options={"mode": "explicit"}, **fields)
        return len(reply.arrivals)

    async with new_session() as session:
        events = await asyncio.gather(*(one(tenants[number % TENANTS]) for number in range(count)))
    print(f"  ({sum(events) / count:.1f} events of text in a reply)")


async def _read_stores(database_url: str) -> dict[str, float]:
    connection = await asyncpg.connect(database_url)
    try:
        return {name: float(value) for name, value in (await connection.fetchrow(_STORES)).items()}
    finally:
        await connection.close()


def _cpu_microseconds(processes: Iterable[psutil.Process]) -> float:
    """With that of their children that have ended."""
    return 1e6 * sum(sum(one.cpu_times()[:4]) for one in processes)


def counters(served: on_ray.Installation) -> dict[str, float]:
    postgres = psutil.Process(served.postgres.process.pid)
    return asyncio.run(_read_stores(served.database_url)) | {
        "worker, µs": _cpu_microseconds(served.gateways[0].workers()),
        "PostgreSQL, µs": _cpu_microseconds([postgres, *postgres.children()]),
        "Redis, µs": _cpu_microseconds([psutil.Process(served.redis.process.pid)]),
        "Redis, bytes": served.redis.run("INFO", "memory")["used_memory"],
        "seconds": time.perf_counter(),
    }


def measure(served: on_ray.Installation, name: str, load: Callable[[float], object]) -> None:
    """`load` takes the share of its whole size to send."""
    print(name)
    load(0.1)
    before = counters(served)
    load(1)
    time.sleep(2)  # for what is reported and saved in batches
    rises = {name: value - before[name] for name, value in counters(served).items()}
    requests, seconds = rises.pop("requests"), rises.pop("seconds")
    print(f"  {requests:,.0f} requests in {seconds:.0f} s. For each:")
    print(*(f"  {name:16}{rise / requests:8,.0f}" for name, rise in rises.items()), sep="\n")


@click.command(help=__doc__)
@click.option("--requests", type=click.IntRange(1000, 100_000), default=4000, show_default=True)
def main(requests: int) -> None:
    Checkpoint.locate(SMOL_135M, weights=False)
    restart_in_own_network()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (script := scratch / "request.lua").write_text(overhead.SCRIPT)
        upstream = f"{overhead.MODEL}={stack.enter_context(servers.mock_upstream(scratch)).url}/v1"
        models = {_ENGINE: {"model": str(write_tiny_model(scratch / _ENGINE)), "threads": 1}}
        served = stack.enter_context(on_ray.installation(models, "--upstream", upstream))
        tenants = [served.new_tenant(credit="1000000", **_LIMITS)[0] for _ in range(TENANTS)]

        def streams(*, leased: bool, reply_tokens: int) -> Callable[[float], object]:
            return lambda share: asyncio.run(
                send(tenants, round(requests * share), leased=leased, reply_tokens=reply_tokens)
            )

        measure(served, "Upstream", lambda share: overhead.load(tenants[0], script, 64, round(20 * share)))
        measure(served, "Engine, 1 token", streams(leased=False, reply_tokens=1))
        measure(served, "Engine, 1 token, leased", streams(leased=True, reply_tokens=1))
        measure(served, "Engine, 100 tokens, leased", streams(leased=True, reply_tokens=100))


if __name__ == "__main__":
    main()
