"""A quiet tenant's chats on the real engine: alone, beside a hostile tenant, and alone again.

Exits 1 if one fails, if their p95 doubles, or if the worker's memory keeps growing.
"""

import asyncio
import random
import statistics
import tempfile
import time
from itertools import cycle, permutations
from pathlib import Path

import aiohttp
import click
import psutil

from benchmarks import servers
from benchmarks.hostile_tenant import HostileTenant
from benchmarks.servers import Endpoint, Saltgate
from benchmarks.timed_replies import chat, new_session
from saltgate.engine.weights.store import default_folder
from saltgate.gateway.config import DEFAULT_MODEL

_MOST_GROWTH = 1.1
_THINGS = (
    *("salt", "glass", "bees", "rivers", "chess", "bread", "clocks", "whales", "maps", "rain"),
    *("jazz", "steel", "tea", "owls", "trains", "silk", "coins", "moss", "kites", "ice"),
    *("opera", "wool", "caves", "radio", "olives", "tides", "ink", "foxes", "bridges", "honey"),
)
_PAIRS = cycle(random.Random(0).sample(list(permutations(_THINGS, 2)), 800))


async def _chat_times(endpoint: Endpoint, model: str, seconds: float) -> list[float]:
    """Each on a new connection, and with a question of its own. An error ends the benchmark."""
    times, until = [], time.monotonic() + seconds
    while (began := time.monotonic()) < until:
        messages = [{"role": "user", "content": "What do {} and {} have in common?".format(*next(_PAIRS))}]
        async with new_session() as session:
            await chat(session, endpoint, model=model, messages=messages, max_tokens=48, ignore_eos=True)
        times.append(time.monotonic() - began)
        await asyncio.sleep(0.2)
    return times


async def _keep_sampling(worker: psutil.Process, megabytes: list[int]) -> None:
    while True:
        megabytes.append(worker.memory_info().rss // 10**6)
        await asyncio.sleep(0.25)


def _p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=20, method="inclusive")[-1]


async def _run(server: Saltgate, model: str, seconds: int) -> bool:
    quiet, other = server.new_tenant()[1], server.new_tenant()[1]
    [worker], memory = server.workers(), list[int]()
    await _chat_times(quiet, model, 2)
    alone = await _chat_times(quiet, model, seconds / 6)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        listed = await session.get(
            f"{server.url}/v1/models", headers={"authorization": f"Bearer {other.key}"}
        )
        hostile = HostileTenant(session, other, model, (await listed.json())["data"][0]["max_model_len"])
        tasks = [asyncio.create_task(one) for one in (_keep_sampling(worker, memory), hostile.run())]
        beside = await _chat_times(quiet, model, seconds)
        for task in tasks:
            assert task.cancel(), task.result()
        await asyncio.wait(tasks)
    await asyncio.sleep(5)
    alone += await _chat_times(quiet, model, seconds / 6)

    for (kind, outcome), count in sorted(hostile.outcomes.items(), key=str):
        print(f"Hostile: {count:6} {kind}: {outcome}")
    for name, times in (("alone", alone), ("beside it", beside)):
        figures = f"median {statistics.median(times):.2f} s, p95 {_p95(times):.2f} s, most {max(times):.2f} s"
        print(f"Quiet, {name}: {len(times)} chats, no error, {figures}")
    print(f"p95 beside it over p95 alone: {(ratio := _p95(beside) / _p95(alone)):.2f} (target under 2)")
    peaks = [max(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]) for n in range(4)]
    growth = peaks[-1] / max(peaks[:2])
    print(f"The worker's memory: {memory[0]} MB before, then at most {peaks} in each quarter of the time")
    print(f"Last quarter over first half: {growth:.2f} (target {_MOST_GROWTH} at most)")
    return ratio < 2 and growth <= _MOST_GROWTH


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--seconds", type=click.IntRange(30, 3600), default=120, show_default=True, help="Beside it.")
def main(model: str, seconds: int) -> None:
    options = "--model", model, "--weights-dir", default_folder()
    with tempfile.TemporaryDirectory() as scratch, servers.saltgate(Path(scratch), *options) as server:
        raise SystemExit(not asyncio.run(_run(server, model, seconds)))


if __name__ == "__main__":
    main()
