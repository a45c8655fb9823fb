"""A light tenant beside a flood, two tenants of unequal weights, and a stream beside a long prompt.

Exits 1 if one misses its target.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import click
import httpx

from benchmarks import servers
from benchmarks.servers import Endpoint, Saltgate
from benchmarks.timed_replies import STEADY
from saltgate.engine.weights.store import default_folder
from saltgate.gateway import sse

SLOTS = 16
FLOOD = 64


class Stream(NamedTuple):
    """`times` has when each of its tokens came."""

    sent: float
    prompt_tokens: int
    times: list[float]


class Traffic:
    """Prompts are random token ids, so none is in the cache."""

    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self._client = client
        self._model = model

    async def send(self, endpoint: Endpoint, prompt_tokens: int, max_tokens: int, log: list[Stream]) -> None:
        body = {
            "model": self._model,
            "prompt": random.choices(range(1000, 30_000), k=prompt_tokens),
            "stream": True,
        }
        body |= {"max_tokens": max_tokens, "temperature": 0, **STEADY}
        log.append(own := Stream(time.perf_counter(), prompt_tokens, []))
        headers = {"authorization": f"Bearer {endpoint.key}"}
        async with self._client.stream(
            "POST", f"{endpoint.url}/v1/completions", json=body, headers=headers
        ) as reply:
            reader = sse.EventReader()
            async for received in reply.raise_for_status().aiter_bytes():
                for data in reader.feed(received):
                    if data != sse.DONE and json.loads(data)["choices"][0]["text"]:
                        own.times.append(time.perf_counter())

    def flood(self, endpoint: Endpoint, count: int, log: list[Stream]) -> list[asyncio.Task[None]]:
        """Keeps so many requests in flight until the tasks are cancelled."""

        async def keep_sending() -> None:
            while True:
                await self.send(endpoint, random.randint(32, 96), random.randint(16, 48), log)

        return [asyncio.create_task(keep_sending()) for _ in range(count)]


async def _stop(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    for ending in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(ending, Exception):
            raise ending
    await asyncio.sleep(1)


def _served(streams: list[Stream], start: float, end: float) -> int:
    """A prompt counts when its first token comes."""
    return sum(
        1 + one.prompt_tokens * (not number)
        for one in streams
        for number, at in enumerate(one.times)
        if start <= at < end
    )


def _p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


async def _beside_a_flood(
    traffic: Traffic, heavy: Endpoint, light: Endpoint, seconds: int
) -> tuple[float, float]:
    """The light one's p95 first-token time, and everybody's tokens a second."""
    theirs: list[Stream] = []
    own: list[Stream] = []
    flood = traffic.flood(heavy, FLOOD, theirs)
    await asyncio.sleep(5)
    start, sending = time.perf_counter(), []
    for _ in range(20):
        sending.append(asyncio.create_task(traffic.send(light, 32, 16, own)))
        await asyncio.sleep(seconds / 20)
    end = time.perf_counter()
    await asyncio.gather(*sending)
    await _stop(flood)
    return _p95([one.times[0] - one.sent for one in own]), _served(theirs + own, start, end) / (end - start)


async def flood(traffic: Traffic, server: Saltgate, seconds: int) -> bool:
    """Under one key, the two are served in the order in which they come."""
    heavy, light = server.new_tenant()[1], server.new_tenant()[1]
    rounds = [
        [await _beside_a_flood(traffic, heavy, own, seconds) for own in (heavy, light)] for _ in range(3)
    ]
    (in_order, all_in_order), (fair, all_fair) = (
        map(statistics.median, zip(*one, strict=True)) for one in zip(*rounds, strict=True)
    )
    print(f"p95 first token: {fair:.2f} s, first come {in_order:.2f} s: {fair / in_order:.2f} (target 0.2)")
    print(
        f"Tokens/s: {all_fair:.0f}, first come {all_in_order:.0f}: {all_fair / all_in_order:.2f} (target 0.9)"
    )
    return bool(fair <= in_order / 5 and all_fair >= 0.9 * all_in_order)


async def weights(traffic: Traffic, server: Saltgate, seconds: int) -> bool:
    logs: dict[int, list[Stream]] = {3: [], 1: []}
    tasks = []
    for weight, log in logs.items():
        tenant_id, endpoint = server.new_tenant()
        server.admin("PATCH", f"/tenants/{tenant_id}", json={"limits": {"weight": weight}})
        tasks += traffic.flood(endpoint, FLOOD // 2, log)
    await asyncio.sleep(5)
    start = time.perf_counter()
    await asyncio.sleep(2 * seconds)
    more, less = (_served(log, start, time.perf_counter()) for log in logs.values())
    await _stop(tasks)
    print(f"Tokens at weights 3 and 1: {more:,} and {less:,}: {more / less:.2f} (target 2.7 to 3.3)")
    return 2.7 <= more / less <= 3.3


async def idle_gap(traffic: Traffic, endpoint: Endpoint) -> float:
    log: list[Stream] = []
    await traffic.send(endpoint, 32, 200, log)
    return statistics.median(later - earlier for earlier, later in pairwise(log[0].times))


async def long_prompt(traffic: Traffic, server: Saltgate, target: float) -> bool:
    streamer, asker = server.new_tenant()[1], server.new_tenant()[1]
    prompts: list[Stream] = []
    streams: list[Stream] = []
    await traffic.send(asker, 4000, 1, prompts)
    running = asyncio.create_task(traffic.send(streamer, 32, 8000, streams))
    await asyncio.sleep(1)
    await traffic.send(asker, 4000, 1, prompts)
    await _stop([running])
    alone, beside = (one.times[0] - one.sent for one in prompts)
    gaps = [
        later - earlier
        for earlier, later in pairwise(streams[0].times)
        if prompts[1].sent < later < prompts[1].times[0]
    ]
    print(
        f"p95 of {len(gaps)} gaps beside the prompt: {_p95(gaps) * 1000:.1f} ms (target {target * 1000:.0f})"
    )
    print(f"The prompt: {beside:.1f} s, and {alone:.1f} s alone: {beside / alone:.2f} (target 4)")
    return _p95(gaps) <= target and beside <= 4 * alone


@contextmanager
def _server(model: str, *options: str) -> Iterator[Saltgate]:
    own = "--model", model, "--speculative", "off", "--weights-dir", str(default_folder())
    with tempfile.TemporaryDirectory() as scratch, servers.saltgate(Path(scratch), *own, *options) as server:
        yield server


async def _run(model: str, seconds: int) -> bool:
    async with httpx.AsyncClient(
        limits=httpx.Limits(max_connections=None), timeout=600, trust_env=False
    ) as client:
        traffic = Traffic(client, model)
        with _server(model, "--max-num-seqs", str(SLOTS)) as server:
            gap = await idle_gap(traffic, server.new_tenant()[1])
            results = [await flood(traffic, server, seconds), await weights(traffic, server, seconds)]
        print(f"An idle engine's gap between tokens: {gap * 1000:.1f} ms")
        with _server(model, "--per-token-target-ms", str(milliseconds := int(3000 * gap))) as server:
            return await long_prompt(traffic, server, milliseconds / 1000) and all(results)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--seconds", type=click.IntRange(5, 600), default=20, show_default=True, help="Of each round.")
def main(model: str, seconds: int) -> None:
    raise SystemExit(not asyncio.run(_run(model, seconds)))


if __name__ == "__main__":
    main()
