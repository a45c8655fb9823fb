"""The hit rate of conversations on one replica, on two, and on two in round robin.

Exits 1 if two replicas keep under 90% of one's hit rate, or one of them takes over 65% of the requests.
"""

import asyncio
import statistics

import click

from benchmarks import on_ray
from benchmarks.conversations import Conversations
from harness.checkpoints import SMOL_135M
from harness.network import restart_in_own_network
from saltgate.engine.checkpoints.checkpoint import Checkpoint

KEPT_TARGET = 0.9
SHARE_TARGET = 0.65
TENANTS, AT_ONCE = 3, 8

# Round robin is the client's taking turns between two pools of one replica.
_REPLICAS = {"one": 1, "two": 2, "left": 1, "right": 1}
_WAYS = {"One replica": ["one"], "Two, by prefix": ["two"], "Two, round robin": ["left", "right"]}


@click.command(help=__doc__)
@click.option("--conversations", type=click.IntRange(8, 500), default=48, show_default=True)
def main(conversations: int) -> None:
    Checkpoint.locate(SMOL_135M)
    restart_in_own_network()
    tables = {name: {"model": SMOL_135M, "threads": 1, "replicas": one} for name, one in _REPLICAS.items()}
    hit_rates, shares = {}, {}
    with on_ray.installation(tables, gateways=2) as served:
        for way, models in _WAYS.items():
            traffic = Conversations([served.new_tenant() for _ in range(TENANTS)], models, AT_ONCE)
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
