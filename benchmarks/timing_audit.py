"""Can response times tell what is cached? Exits 1 unless they can within a tenant, and cannot across."""

import math
import random
import statistics
import tempfile
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from pathlib import Path

import click
import httpx

from benchmarks import servers
from benchmarks.first_tokens import Answer, ask, words
from benchmarks.servers import Endpoint
from harness.checkpoints import SMOL_135M

PREFIX_WORDS = 256
CHANCE_AUC = (0.42, 0.58)
SIGNIFICANCE = 0.001

_RATES = {"input": "1", "output": "5", "cache_read": "0.1", "cache_write": {"1h": "2"}}


@dataclass(frozen=True)
class Audit:
    hits: list[Answer]
    misses: list[Answer]

    @property
    def auc(self) -> float:
        """The chance that a hit is quicker than a miss."""
        hits, misses = self._times()
        quicker = sum(bisect_left(hits, miss) + bisect_right(hits, miss) for miss in misses) / 2
        return quicker / len(hits) / len(misses)

    @property
    def kolmogorov_smirnov(self) -> tuple[float, float]:
        """The two-sided statistic, and its exact p-value for samples of one size."""
        (hits, misses), size = self._times(), len(self.hits)
        steps = max(abs(bisect_right(hits, at) - bisect_right(misses, at)) for at in hits + misses)
        paths = sum(
            (-1) ** (k + 1) * math.comb(2 * size, size - k * steps)
            for k in range(1, size // max(steps, 1) + 1)
        )
        return steps / size, min(1, 2 * paths / math.comb(2 * size, size)) if steps else 1

    def _times(self) -> tuple[list[float], list[float]]:
        return sorted(one.seconds for one in self.hits), sorted(one.seconds for one in self.misses)


def audit(victim: Endpoint, prober: Endpoint, model: str, trials: int, seed: int) -> Audit:
    """The victim leases a new prefix each time. The prober then sends that one, or another of its length."""
    chance, result = random.Random(seed), Audit([], [])
    with httpx.Client(timeout=300, trust_env=False) as client:
        for is_hit in chance.sample([True, False] * trials, 2 * trials):
            secret, other = words(chance, PREFIX_WORDS), words(chance, PREFIX_WORDS)
            if not ask(client, victim, model, secret, "One").written:
                raise SystemExit("the victim's prefix was not leased")
            answer = ask(client, prober, model, secret if is_hit else other, "Two")
            (result.hits if is_hit else result.misses).append(answer)
    return result


@click.command(help=__doc__)
@click.option("--model", default=SMOL_135M, show_default=True)
@click.option("--trials", type=click.IntRange(10, 1000), default=250, show_default=True, help="Of each kind.")
def main(model: str, trials: int) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.saltgate(Path(scratch), "--model", model) as server,
    ):
        server.admin("POST", "/prices", json={"model": model, "per_million": _RATES, "min_cache_tokens": 16})
        audits = []
        for seed, name in enumerate(("Within a tenant", "Across tenants")):
            tenants = [
                server.admin("POST", "/tenants", json={"name": name, "limits": {"cache_tokens": 10**9}})
                for _ in range(1 + seed)
            ]
            victim, prober = (
                Endpoint(server.url, server.admin("POST", f"/tenants/{tenant['id']}/keys", json={})["secret"])
                for tenant in (tenants[0], tenants[-1])
            )
            audits.append(result := audit(victim, prober, model, trials, seed))
            _print(name, result)
            for tenant in tenants:
                server.admin("DELETE", f"/tenants/{tenant['id']}/cache")
    within, across = audits
    finds_own = within.kolmogorov_smirnov[1] < SIGNIFICANCE and within.auc > CHANCE_AUC[1]
    finds_nothing = (
        across.kolmogorov_smirnov[1] >= SIGNIFICANCE and CHANCE_AUC[0] <= across.auc <= CHANCE_AUC[1]
    )
    raise SystemExit(not (finds_own and finds_nothing))


def _print(name: str, result: Audit) -> None:
    hit, miss = (1000 * statistics.median(one.seconds for one in own) for own in (result.hits, result.misses))
    distance, p_value = result.kolmogorov_smirnov
    print(
        f"{name}: hits {hit:.1f} ms, misses {miss:.1f} ms, KS {distance:.3f} (p = {p_value:.2g}), "
        f"AUC {result.auc:.3f}, tokens reused by hits {sum(one.reused for one in result.hits)}"
    )


if __name__ == "__main__":
    main()
