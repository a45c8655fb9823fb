"""Gaps between tokens while prompts arrive, with prefill and decode together and apart, on two cores.

Exits 1 unless the split has the lowest p99, with no transfer failed.
"""

import asyncio
import random
import statistics
import time
from collections import defaultdict

import click

from benchmarks import on_ray
from benchmarks.first_tokens import words
from benchmarks.servers import Endpoint
from benchmarks.timed_replies import STEADY, Reply, chat, new_session
from harness.checkpoints import SMOL_135M
from harness.network import restart_in_own_network
from saltgate.engine.checkpoints.checkpoint import Checkpoint

CLIENTS, REQUESTS_EACH = 4, 4
WAYS = {
    "one": {"threads": 2},
    "two": {"threads": 1, "replicas": 2},
    "split": {"threads": 1, "prefill_replicas": 1},
}


async def run(endpoint: Endpoint, model: str) -> list[Reply]:
    async def client(chance: random.Random) -> list[Reply]:
        replies = []
        for _ in range(REQUESTS_EACH):
            messages = [{"role": "user", "content": words(chance, chance.randint(512, 1536))}]
            fields = {"model": model, "messages": messages, "max_tokens": chance.randint(128, 384)}
            replies.append(await chat(session, endpoint, **fields, **STEADY))
        return replies

    async with new_session() as session:
        each = await asyncio.gather(*(client(random.Random(seed)) for seed in range(CLIENTS)))
    return [reply for replies in each for reply in replies]


def figures_of(replies: list[Reply], seconds: float) -> dict[str, float]:
    gaps = statistics.quantiles((1000 * gap for one in replies for gap in one.gaps), n=100)
    return {
        "p50 gap, ms": gaps[49],
        "p99 gap, ms": gaps[98],
        "median first token, ms": 1000 * statistics.median(one.arrivals[0] for one in replies),
        "output tokens a second": sum(one.usage["completion_tokens"] for one in replies) / seconds,
    }


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1, 20), default=3, show_default=True)
def main(rounds: int) -> None:
    Checkpoint.locate(SMOL_135M)
    restart_in_own_network()
    runs: dict[str, list[dict[str, float]]] = defaultdict(list)
    with on_ray.installation({name: {"model": SMOL_135M, **one} for name, one in WAYS.items()}) as served:
        for model in [*WAYS] * rounds:
            [endpoint], began = served.new_tenant(), time.perf_counter()  # so nothing is cached
            replies = asyncio.run(run(endpoint, model))
            runs[model].append(figures_of(replies, time.perf_counter() - began))
        done = served.total('saltgate_transfers_total{model="split",outcome="done"}')
    medians = {
        model: {name: statistics.median(one[name] for one in own) for name in own[0]}
        for model, own in runs.items()
    }
    for model, figures in medians.items():
        print(f"{model:6}", *(f"{name}: {value:.1f}" for name, value in figures.items()), sep="   ")
    print(f"{done:.0f} of {(sent := rounds * CLIENTS * REQUESTS_EACH)} transfers were done.")
    raise SystemExit(done != sent or min(medians, key=lambda one: medians[one]["p99 gap, ms"]) != "split")


if __name__ == "__main__":
    main()
