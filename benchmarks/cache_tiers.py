"""How much sooner the first token comes from each tier than cold. Exits 1 below 25 times, or 5 from disk."""

import os
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import click
import httpx

from benchmarks import servers
from benchmarks.first_tokens import Answer, ask, words
from benchmarks.timed_replies import STEADY
from harness.programs import wait_for
from saltgate.gateway.config import DEFAULT_MODEL

PREFIX_TOKENS = 2048
POOL_TOKENS = 2560
TARGETS = {"device": 25, "disk": 5}

_SYSTEM_TOKENS = 3  # before the text, in SmolLM2's template
_QUESTION = "What do these words have in common?"


class Bench:
    def __init__(self, server: servers.Saltgate, folder: Path) -> None:
        self._server, self._folder = server, folder
        self._client = httpx.Client(timeout=300, trust_env=False)
        self._tenant, self._other = (server.new_tenant()[1] for _ in range(2))
        [self._engine] = server.children("saltgate.engine.process")

    def ask(self, prefix: str) -> Answer:
        return ask(self._client, self._tenant, DEFAULT_MODEL, prefix, _QUESTION)

    def wait_until_filed(self, prefixes: int) -> None:
        wait_for(
            lambda: self._server.admin("GET", "/cache")["data"][0]["used"]["disk"] == prefixes * PREFIX_TOKENS
        )

    def evict(self, chance: random.Random) -> None:
        """From the device, with another tenant's prompt, and from the page cache."""
        prompt = chance.choices(range(1000, 30_000), k=POOL_TOKENS - 1)
        self._client.send(self._completion(prompt=prompt, max_tokens=1)).raise_for_status()
        for path in self._folder.rglob("*.kv"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def bytes_read(self) -> int:
        """From the disk itself."""
        return self._engine.io_counters().read_bytes

    def longest_pause(self, meanwhile: Callable[[], object]) -> float:
        """In another tenant's stream."""
        request = self._completion(prompt=[1000], stream=True, max_tokens=120, **STEADY)
        response = self._client.send(request, stream=True)
        beside = threading.Timer(0.3, meanwhile)
        beside.start()
        arrivals = [time.perf_counter() for line in response.raise_for_status().iter_lines() if line]
        beside.join()
        return max(later - earlier for earlier, later in pairwise(arrivals))

    def _completion(self, **fields: object) -> httpx.Request:
        url, headers = f"{self._other.url}/v1/completions", {"authorization": f"Bearer {self._other.key}"}
        return self._client.build_request(
            "POST", url, json={"model": DEFAULT_MODEL, **fields}, headers=headers
        )


def measure(tier: str, rounds: int, times: dict[str, list[float]], pauses: dict[str, list[float]]) -> None:
    """Without a RAM tier, what has left the device must come from disk."""
    ram_tokens, chance = PREFIX_TOKENS if tier == "RAM" else 0, random.Random(tier)
    sizes = "--kv-cache-tokens", str(POOL_TOKENS), "--ram-cache-tokens", str(ram_tokens)
    with tempfile.TemporaryDirectory() as scratch, servers.saltgate(Path(scratch), *sizes) as server:
        bench = Bench(server, Path(scratch))
        for number in range(1, rounds + 1):
            prefix = words(chance, PREFIX_TOKENS - _SYSTEM_TOKENS + 1)
            answers = {"cold": bench.ask(prefix)}
            bench.wait_until_filed(number)
            answers["device"] = bench.ask(prefix)
            if tier == "disk":
                pauses["the device"].append(bench.longest_pause(lambda: bench.ask(prefix)))  # noqa: B023
            bench.evict(chance)
            read_before = bench.bytes_read()
            answers[tier] = bench.ask(prefix)
            _check(answers, tier, bench.bytes_read() - read_before)
            for name, answer in answers.items():
                times[name].append(answer.seconds)
            if tier == "disk":
                bench.evict(chance)
                pauses["disk"].append(bench.longest_pause(lambda: bench.ask(prefix)))  # noqa: B023


def _check(answers: dict[str, Answer], tier: str, bytes_read: int) -> None:
    cold = answers["cold"]
    for name, answer in answers.items():
        expected = (0, PREFIX_TOKENS) if answer is cold else (PREFIX_TOKENS, 0)
        if (
            min(answer.read, answer.reused, PREFIX_TOKENS),
            answer.written,
        ) != expected or answer.choices != cold.choices:
            raise SystemExit(f"{name} gave {answer}, after {cold}")
    if (bytes_read > 50e6) != (tier == "disk"):
        raise SystemExit(
            f"the engine read {bytes_read} bytes from disk for {tier}; is TMPDIR on a real disk?"
        )


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1, 50), default=7, show_default=True)
def main(rounds: int) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    pauses: dict[str, list[float]] = defaultdict(list)
    for tier in ("RAM", "disk"):
        measure(tier, rounds, times, pauses)
    ratios = {name: statistics.median(times["cold"]) / statistics.median(own) for name, own in times.items()}
    for name, own in times.items():
        median, low, high = (1000 * one for one in (statistics.median(own), min(own), max(own)))
        print(f"{name:7} {median:6.0f} ms ({low:.0f} to {high:.0f})  {ratios[name]:5.1f} times sooner")
    for name, own in pauses.items():
        print(
            f"Another stream's longest pause beside a hit from {name}: {1000 * statistics.median(own):.0f} ms"
        )
    raise SystemExit(any(ratios[name] < target for name, target in TARGETS.items()))


if __name__ == "__main__":
    main()
