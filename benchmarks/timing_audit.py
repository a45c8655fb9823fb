"""Can response times tell what is cached? Exits 1 unless they can within a tenant, and cannot across."""

import math
import random
import statistics
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
import httpx

from benchmarks import servers
from benchmarks.first_tokens import Answer, ask, ask_plainly, words
from benchmarks.servers import Endpoint
from harness.checkpoints import SMOL_135M, write_checkpoint
from harness.gguf_files import write_gguf
from harness.programs import running_llama_server

PREFIX_WORDS = 256
CHANCE_AUC = (0.42, 0.58)
SIGNIFICANCE = 0.001

_UPSTREAM = "upstream"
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


Ask = Callable[[httpx.Client, Endpoint, str, str, str], Answer]


def audit(victim: Endpoint, prober: Endpoint, model: str, trials: int, seed: int, ask: Ask) -> Audit:
    """The victim sends a new prefix each time. The prober then sends that one, or another of its length."""
    chance, result = random.Random(seed), Audit([], [])
    length = PREFIX_WORDS // 5 if model == _UPSTREAM else PREFIX_WORDS  # its model has a token for each byte
    with httpx.Client(timeout=300, trust_env=False) as client:
        for is_hit in chance.sample([True, False] * trials, 2 * trials):
            secret, other = words(chance, length), words(chance, length)
            if not ask(client, victim, model, secret, "One").written and model != _UPSTREAM:
                raise SystemExit("the victim's prefix was not leased")
            answer = ask(client, prober, model, secret if is_hit else other, "Two")
            (result.hits if is_hit else result.misses).append(answer)
    return result


@click.command(help=__doc__)
@click.option("--model", default=SMOL_135M, show_default=True)
@click.option(
    "--llama-server", is_flag=True, help="Audit llama.cpp as an upstream, with a tiny random model."
)
@click.option("--trials", type=click.IntRange(10, 1000), default=250, show_default=True, help="Of each kind.")
def main(model: str, llama_server: bool, trials: int) -> None:
    audits: list[tuple[str, int, Ask]] = [("Within a tenant", 1, ask), ("Across tenants", 2, ask)]
    with ExitStack() as stack:
        scratch, flags = Path(stack.enter_context(tempfile.TemporaryDirectory())), ("--model", model)
        if llama_server:
            (folder := scratch / "model").mkdir()
            file = write_gguf(write_checkpoint(folder), folder / "model.gguf", is_random=True)
            url = stack.enter_context(running_llama_server(file))
            model, flags = _UPSTREAM, ("--upstream", f"{_UPSTREAM}={url}")
            audits.append(("Across tenants, plain prompts", 2, ask_plainly))
        server = stack.enter_context(servers.saltgate(scratch, *flags))
        server.admin("POST", "/prices", json={"model": model, "per_million": _RATES, "min_cache_tokens": 16})
        results = []
        for seed, (name, tenant_count, how) in enumerate(audits):
            tenants = [
                server.admin("POST", "/tenants", json={"name": name, "limits": {"cache_tokens": 10**9}})
                for _ in range(tenant_count)
            ]
            victim, prober = (
                Endpoint(server.url, server.admin("POST", f"/tenants/{tenant['id']}/keys", json={})["secret"])
                for tenant in (tenants[0], tenants[-1])
            )
            results.append(result := audit(victim, prober, model, trials, seed, how))
            _print(name, result)
            for tenant in tenants:
                server.admin("DELETE", f"/tenants/{tenant['id']}/cache")
    within, *across = results
    finds_own = within.kolmogorov_smirnov[1] < SIGNIFICANCE and within.auc > CHANCE_AUC[1]
    finds_nothing = all(
        one.kolmogorov_smirnov[1] >= SIGNIFICANCE and CHANCE_AUC[0] <= one.auc <= CHANCE_AUC[1]
        for one in across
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
