"""The hit rate of conversations on one replica, on two, and on two in round robin.

Exits 1 if two replicas keep under 90% of one's hit rate, or one of them takes over 65% of the requests.
"""

import asyncio
import random
import statistics
from itertools import cycle

import aiohttp
import click

from benchmarks import on_ray
from benchmarks.first_tokens import words
from benchmarks.servers import Endpoint
from benchmarks.timed_replies import Reply, chat, new_session
from harness.checkpoints import SMOL_135M
from harness.network import restart_in_own_network
from saltgate.engine.checkpoints.checkpoint import Checkpoint

KEPT_TARGET = 0.9
SHARE_TARGET = 0.65
TENANTS, AT_ONCE = 3, 8

# Round robin is the client's taking turns between two pools of one replica.
_REPLICAS = {"one": 1, "two": 2, "left": 1, "right": 1}
_WAYS = {"One replica": ["one"], "Two, by prefix": ["two"], "Two, round robin": ["left", "right"]}


class Conversations:
    """Each tenant has one system prompt. Every request goes through a gateway that is chosen at random."""

    def __init__(self, tenants: list[list[Endpoint]], models: list[str]) -> None:
        self.replies: list[Reply] = []
        self._tenants = tenants
        self._models = cycle(models)
        self._places = asyncio.Semaphore(AT_ONCE)

    async def run(self, count: int) -> None:
        async with new_session() as session:
            await asyncio.gather(*(self._converse(session, seed) for seed in range(count)))

    def hit_rate(self) -> float:
        """By what the engines reused, which a lease's bill would not show."""
        prompts = sum(one.usage["prompt_tokens"] for one in self.replies)
        return float(sum(one.cache["reused_tokens"] for one in self.replies) / prompts)

    async def _converse(self, session: aiohttp.ClientSession, seed: int) -> None:
        chance, tenant = random.Random(seed), seed % TENANTS
        messages = [{"role": "system", "content": words(random.Random(-tenant - 1), 128)}]
        async with self._places:
            for _ in range(chance.randint(3, 8)):
                messages.append({"role": "user", "content": words(chance, chance.randint(32, 160))})
                endpoint, model = chance.choice(self._tenants[tenant]), next(self._models)
                reply = await chat(session, endpoint, model=model, messages=messages, max_tokens=24)
                self.replies.append(reply)
                messages.append({"role": "assistant", "content": reply.text})
                await asyncio.sleep(chance.uniform(0, 1))


@click.command(help=__doc__)
@click.option("--conversations", type=click.IntRange(8, 500), default=48, show_default=True)
def main(conversations: int) -> None:
    Checkpoint.locate(SMOL_135M)
    restart_in_own_network()
    tables = {name: {"model": SMOL_135M, "threads": 1, "replicas": one} for name, one in _REPLICAS.items()}
    hit_rates, shares = {}, {}
    with on_ray.installation(tables, gateways=2) as served:
        for way, models in _WAYS.items():
            traffic = Conversations([served.new_tenant() for _ in range(TENANTS)], models)
            asyncio.run(traffic.run(conversations))
            taken = [
                served.total(f'saltgate_replica_requests_total{{model="{model}",replica="{number}"}}')
                for model in models
                for number in range(_REPLICAS[model])
            ]
            hit_rates[way], shares[way] = traffic.hit_rate(), max(taken) / sum(taken)
            first_token = statistics.median(one.arrivals[0] for one in traffic.replies if one.arrivals)
            print(
                f"{way:17} {len(traffic.replies)} requests  hit rate {hit_rates[way]:.1%}, "
                f"{hit_rates[way] / hit_rates['One replica']:.1%} of one replica's  "
                f"busiest takes {shares[way]:.1%}  median first token {1000 * first_token:.0f} ms"
            )
    kept = hit_rates["Two, by prefix"] / hit_rates["One replica"]
    raise SystemExit(kept < KEPT_TARGET or shares["Two, by prefix"] > SHARE_TARGET)


if __name__ == "__main__":
    main()
