"""What a request costs the gateway, PostgreSQL and Redis, in CPU time and in bytes.

The engine is a tiny random model with SmolLM2's tokenizer, on Ray. Its own work is not counted. Each baseline
has stores and an engine of its own, and takes turns with this release. Exits 1 on a miss of a target.
"""

import asyncio
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
_UPSTREAM_SECONDS = 20  # for each 4,000 of `--requests`
_WORKER, _REDIS = "worker, µs", "Redis, µs"
_LIMITS = overhead.LIMITS | {"allowed_models": [overhead.MODEL, _ENGINE]}
_STORES = """
SELECT (SELECT count(*) FROM usage_records) AS requests,
    (SELECT sum(pg_total_relation_size(oid)) FROM pg_class
        WHERE oid = 'usage_records'::regclass OR oid IN (SELECT relid FROM pg_partition_tree('usage_records'))
    ) AS "records, bytes",
    pg_database_size(current_database()) AS "database, bytes",
    pg_current_wal_lsn() - '0/0' AS "log, bytes"
"""


def write_tiny_model(folder: Path, **changes: Any) -> Path:
    real = Checkpoint.locate(SMOL_135M, weights=False)
    sizes = {"vocab_size": real.read_json("config.json")["vocab_size"], "num_hidden_layers": 1}
    write_checkpoint(folder, generation={"eos_token_id": 2}, **sizes, **changes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real.folder / name, folder)
    return folder


async def send(tenants: list[servers.Endpoint], count: int, *, leased: bool, reply_tokens: int) -> int:
    """Each tenant's prompts share a prefix, and end in a question that is new. Returns the events of text."""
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
    return sum(events)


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
        _WORKER: _cpu_microseconds(served.gateways[0].workers()),
        "PostgreSQL, µs": _cpu_microseconds([postgres, *postgres.children()]),
        _REDIS: _cpu_microseconds([psutil.Process(served.redis.process.pid)]),
        "Redis, bytes": served.redis.run("INFO", "memory")["used_memory"],
    }


class Release(NamedTuple):
    served: on_ray.Installation
    tenants: list[servers.Endpoint]


Load = Callable[[list[servers.Endpoint], int], int]
"""Sends so many requests as the tenants, and returns how many events of text were streamed."""


def measure(releases: Sequence[Release], load: Load, requests: int, rounds: int) -> list[dict[str, float]]:
    """What a request costs each release. They take turns, so that noise on the machine falls on all alike."""
    for release in releases:
        load(release.tenants, max(requests // 10, 2 * TENANTS))
    rises = [Counter[str]() for _ in releases]
    for _ in range(rounds):
        for release, rise in zip(releases, rises, strict=True):
            before, began = counters(release.served), time.perf_counter()
            rise["events of text"] += load(release.tenants, requests // rounds)
            rise.update({"elapsed, µs": 1e6 * (time.perf_counter() - began)})
            time.sleep(1)  # for what is reported and saved in batches
            rise.update({name: value - before[name] for name, value in counters(release.served).items()})
    return [
        {name: total / rise["requests"] for name, total in rise.items() if name != "requests"}
        for rise in rises
    ]


def report(costs: list[dict[str, float]]) -> None:
    """A column for each release. Beside a baseline's CPU time is this release's share of it."""
    own, *others = costs
    for name, value in own.items():
        cells = [f"{value:12,.0f}"]
        for other in others:
            share = f"({value / other[name]:.2f})" if name.endswith("µs") and other[name] else ""
            cells.append(f"{other[name]:12,.0f} {share:6}")
        print(f"  {name:16}", *cells)


def _streams(tenants: list[servers.Endpoint], count: int, *, leased: bool, reply_tokens: int) -> int:
    return asyncio.run(send(tenants, count, leased=leased, reply_tokens=reply_tokens))


def _to_the_upstream(script: Path, tenants: list[servers.Endpoint], count: int) -> int:
    overhead.load(tenants[0], script, 64, max(1, round(_UPSTREAM_SECONDS * count / 4000)))
    return 0


_STREAMS: dict[str, Load] = {
    "1-token": partial(_streams, leased=False, reply_tokens=1),
    "1-token-leased": partial(_streams, leased=True, reply_tokens=1),
    "100-tokens-leased": partial(_streams, leased=True, reply_tokens=100),
}
_LOADS = "upstream", *_STREAMS
_PROGRAM = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_SHARE = click.FloatRange(0, min_open=True)


@click.command(help=__doc__)
@click.option("--requests", type=click.IntRange(200, 100_000), default=4000, show_default=True)
@click.option("--rounds", type=click.IntRange(1, 5), default=2, show_default=True, help="Turns at each load.")
@click.option("--load", "chosen", type=click.Choice(_LOADS), multiple=True, help="Only this one. Repeatable.")
@click.option(
    "--baseline",
    "baselines",
    type=_PROGRAM,
    multiple=True,
    help="The saltgate program of another release, in an environment of its own. Repeatable.",
)
@click.option("--worker-target", type=_SHARE, help="The most of the first baseline's CPU, at the last load.")
@click.option("--redis-target", type=_SHARE, help="The most of the last baseline's CPU, at every load.")
def main(
    requests: int,
    rounds: int,
    chosen: tuple[str, ...],
    baselines: tuple[Path, ...],
    worker_target: float | None,
    redis_target: float | None,
) -> None:
    if (worker_target or redis_target) and not baselines:
        raise click.UsageError("a target needs a --baseline")
    Checkpoint.locate(SMOL_135M, weights=False)
    restart_in_own_network()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (script := scratch / "request.lua").write_text(overhead.SCRIPT)
        upstream = f"{overhead.MODEL}={stack.enter_context(servers.mock_upstream(scratch)).url}/v1"
        models = {_ENGINE: {"model": str(write_tiny_model(scratch / _ENGINE)), "threads": 1}}
        releases = []
        for program in (servers.SALTGATE, *baselines):
            served = stack.enter_context(on_ray.installation(models, "--upstream", upstream, program=program))
            tenants = [served.new_tenant(credit="1000000", **_LIMITS)[0] for _ in range(TENANTS)]
            releases.append(Release(served, tenants))

        print("For each request: this release", *(f"{one} (our share)" for one in baselines), sep=", ")
        loads, is_met = _STREAMS | {"upstream": partial(_to_the_upstream, script)}, True
        for name in chosen or _LOADS:
            print(name)
            report(costs := measure(releases, loads[name], requests, rounds))
            is_met &= not redis_target or costs[0][_REDIS] <= redis_target * costs[-1][_REDIS]
        is_met &= not worker_target or costs[0][_WORKER] <= worker_target * costs[1][_WORKER]
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
