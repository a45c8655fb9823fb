"""The worker's CPU for the 30th turn of a leased conversation of 30,000 tokens, and for a short first turn.

The engine is a tiny random model with SmolLM2's tokenizer and template, beside PostgreSQL and Redis. Requests
come one at a time, mark their last message, and stream one token. What the worker uses when idle is taken
off, since a long turn waits longer for the engine. Exits 1 if that costs over three times the short one.
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from benchmarks import servers
from benchmarks.capacity import QUESTION_WORDS, write_tiny_model
from benchmarks.first_tokens import words
from benchmarks.timed_replies import STEADY, Reply, chat, new_session
from harness.programs import running_postgres, running_redis, wait_for

TURNS, MESSAGE_WORDS = 30, 504
MOST_RATIO = 3

_MODEL = "tiny"
_CONTEXT = 32_768
# One head, for the shortest waits: the longer they are, the more the idle worker's noise counts.
_SIZES = {
    "max_position_embeddings": _CONTEXT,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_LEASED_TOKENS = 2**21
_LEAST_READ_TOKENS = 28_000
_IDLE_SECONDS = 5
_SETTLING_SECONDS = 0.3  # for what is reported and saved in batches

Messages = list[dict[str, str]]
_chance = random.Random(0)


def _exchange() -> Messages:
    """An answer that the worker has not seen as a part of a prompt, and the next question."""
    return [{"role": role, "content": words(_chance, MESSAGE_WORDS)} for role in ("assistant", "user")]


def _first_turn() -> Messages:
    return [{"role": "user", "content": words(_chance, QUESTION_WORDS)}]


class Release:
    """One program's server, and the CPU time that its worker has used for each kind of request."""

    def __init__(self, server: servers.Saltgate) -> None:
        self._tenant = server.new_tenant(credit="1000000")[1]
        wait_for(lambda: servers.answers(f"{server.url}/v1/models", self._tenant.key))
        [self._worker] = server.workers()
        self._used, self._elapsed, self._requests = Counter[str](), Counter[str](), Counter[str]()

    async def send(self, prompts: list[Messages]) -> list[Reply]:
        mark = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        fields = {"model": _MODEL, "max_tokens": 1, "prompt_cache_options": {"mode": "explicit"}, **STEADY}
        async with new_session() as session:
            return [
                await chat(session, self._tenant, messages=[*earlier, last | mark], **fields)
                for *earlier, last in prompts
            ]

    def measure(self, name: str, prompts: list[Messages]) -> list[Reply]:
        before, began = self._cpu_microseconds(), time.perf_counter()
        replies = asyncio.run(self.send(prompts))
        time.sleep(_SETTLING_SECONDS if prompts else _IDLE_SECONDS)
        self._used[name] += self._cpu_microseconds() - before
        self._elapsed[name] += round(1e6 * (time.perf_counter() - began))
        self._requests[name] += len(prompts)
        return replies

    def microseconds_for(self, name: str) -> float:
        return self._used[name] / self._requests[name] - self.idle_microseconds_in(name)

    def idle_microseconds_in(self, name: str) -> float:
        return self._elapsed[name] / self._requests[name] * self._used["idle"] / self._elapsed["idle"]

    def _cpu_microseconds(self) -> int:
        return round(1e6 * sum(self._worker.cpu_times()[:2]))


@contextmanager
def _serving(program: Path, model: Path) -> Iterator[Release]:
    with tempfile.TemporaryDirectory() as scratch, running_postgres() as postgres, running_redis() as redis:
        options: servers.Command = ["--model", model, "--served-model-name", _MODEL, "--speculative", "off"]
        options += ["--database-url", postgres.new_database(), "--redis-url", redis.url, "--threads", "1"]
        options += ["--kv-cache-tokens", str(2 * _CONTEXT), "--ram-cache-tokens", "0", "--cache-share", "0.5"]
        options += ["--disk-cache-tokens", str(2 * _LEASED_TOKENS), "--cache-dir", Path(scratch, "cache")]
        with servers.saltgate(Path(scratch), *options, script=program) as server:
            yield Release(server)


def _check_leases(replies: list[Reply]) -> None:
    for reply in replies:
        read = reply.usage["prompt_tokens_details"]["cached_tokens"]
        if read < _LEAST_READ_TOKENS or not reply.cache["written_tokens"]:
            raise SystemExit(f"a turn did not both read and extend its lease: {reply.usage}, {reply.cache}")


def _report(name: str, releases: list[Release], figure: Callable[[Release], float], form: str) -> None:
    own, *others = map(figure, releases)
    print(f"{name:18}{own:10{form}}", *(f"{other:10{form}} ({own / other:.2f})" for other in others))


def _ratio(release: Release) -> float:
    return release.microseconds_for("last") / release.microseconds_for("first")


@click.command(help=__doc__)
@click.option("--requests", type=click.IntRange(5, 300), default=40, show_default=True, help="In a round.")
@click.option("--rounds", type=click.IntRange(1, 5), default=3, show_default=True)
@click.option(
    "--baseline",
    "baselines",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    multiple=True,
    help="The saltgate program of another release, in an environment of its own. Repeatable.",
)
def main(requests: int, rounds: int, baselines: tuple[Path, ...]) -> None:
    earlier = [message for _ in range(TURNS - 1) for message in _exchange()][1:]
    with ExitStack() as stack:
        model = write_tiny_model(Path(stack.enter_context(tempfile.TemporaryDirectory()), _MODEL), **_SIZES)
        releases = [stack.enter_context(_serving(one, model)) for one in (servers.SALTGATE, *baselines)]
        for release in releases:
            asyncio.run(release.send([earlier, earlier + _exchange(), *(_first_turn() for _ in range(30))]))
        for release in releases * rounds:  # in turn, so that noise on the machine falls on all alike
            release.measure("first", [_first_turn() for _ in range(4 * requests)])
            replies = release.measure("last", [earlier + _exchange() for _ in range(requests)])
            _check_leases(replies)
            release.measure("idle", [])
    print(f"Turn {TURNS} has {replies[-1].usage['prompt_tokens']:,} tokens, of which two messages are new.")
    print("The worker's CPU: this release", *(f"{one} (our share)" for one in baselines), sep=", ")
    _report("first turn, µs", releases, lambda one: one.microseconds_for("first"), ",.0f")
    _report(f"turn {TURNS}, µs", releases, lambda one: one.microseconds_for("last"), ",.0f")
    _report("  idle, taken off", releases, lambda one: one.idle_microseconds_in("last"), ",.0f")
    _report("their ratio", releases, _ratio, ".2f")
    raise SystemExit(_ratio(releases[0]) > MOST_RATIO)


if __name__ == "__main__":
    main()
