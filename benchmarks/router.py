"""Saltgate beside `litellm.Router`, on the same failing members under the same load.

Exits 1 unless Saltgate has fewer errors and a lower p99.
"""

import asyncio
import json
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

import click

from benchmarks import servers
from benchmarks.http_load import offer_to
from benchmarks.members import FIRST_TOKEN_TIMEOUT_SECONDS, MockMember
from benchmarks.open_load import Arrival, Outcome, arrivals, percentile
from harness.network import restart_in_own_network

MODEL = "pooled"
FAULT_SECONDS, CALM_SECONDS = 5, 2
FAULTS = (MockMember.killed, MockMember.frozen, MockMember.failing, MockMember.slowed) * 2
LITELLM_SETTINGS = {
    "routing_strategy": "simple-shuffle",
    "num_retries": 3,
    "allowed_fails": 0,
    "cooldown_time": 5,
    "enable_weighted_failover": True,
    "timeout": FIRST_TOKEN_TIMEOUT_SECONDS,
    "stream_timeout": FIRST_TOKEN_TIMEOUT_SECONDS,
}

_WARM_UP_SECONDS = 3
_RUN_SECONDS = CALM_SECONDS + len(FAULTS) * (FAULT_SECONDS + CALM_SECONDS)

Begun = Callable[[], list[Outcome]]
"""A load that has just begun. Calling it waits for its outcomes."""


@contextmanager
def through_saltgate(
    members: list[MockMember], warm_up: list[Arrival], load: list[Arrival]
) -> Iterator[Begun]:
    with servers.two_workers("--model", "none") as gateway, ThreadPoolExecutor() as threads:
        gateway.add_model(MODEL, upstreams=[one.upstream for one in members])
        _, tenant = gateway.new_tenant()
        time.sleep(1)  # for the other worker to hear of it
        asyncio.run(offer_to(tenant, warm_up))
        yield threads.submit(asyncio.run, offer_to(tenant, load)).result


@contextmanager
def through_litellm(
    python: Path,
    settings: dict[str, object],
    members: list[MockMember],
    warm_up: list[Arrival],
    load: list[Arrival],
) -> Iterator[Begun]:
    routes = ({"model": "openai/mock", "api_base": f"{one.origin}/v1", "api_key": "none"} for one in members)
    settings = settings | {"model_list": [{"model_name": MODEL, "litellm_params": one} for one in routes]}
    variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+") as log:
        json.dump({"settings": settings, "warm_up": warm_up, "load": load}, given)
        given.seek(0)
        with subprocess.Popen(
            [python, "-m", "benchmarks.litellm_router"],
            cwd=Path(__file__).parents[1],
            env=variables,
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process:
            output = process.stdout
            assert output
            if not output.readline():
                log.seek(0)
                raise SystemExit(f"LiteLLM did not start:\n{log.read()}")
            yield lambda: [Outcome(**one) for one in json.loads(output.readline())]


def inflict_faults(members: list[MockMember]) -> None:
    """One at a time, each on the next member. They keep to the clock, so both routers meet them alike."""
    start = time.monotonic()
    for number, fault in enumerate(FAULTS):
        due = start + CALM_SECONDS + number * (FAULT_SECONDS + CALM_SECONDS)
        time.sleep(max(0, due - time.monotonic()))
        with fault(members[number % len(members)]):
            time.sleep(FAULT_SECONDS)


def _load(seconds: int, per_second: int, seed: int) -> list[Arrival]:
    return list(takewhile(lambda one: one.at < seconds, arrivals(MODEL, per_second, seed)))


def _report(name: str, outcomes: list[Outcome]) -> tuple[int, float]:
    """Returns the number of errors, and the p99."""
    failed, p99 = [one for one in outcomes if one.error], percentile(outcomes, 99)
    cut = sum(one.has_begun for one in failed)
    late = sum(one.seconds > FIRST_TOKEN_TIMEOUT_SECONDS for one in outcomes)
    print(
        f"{name:9} {len(outcomes)} requests  errors {len(failed)}, of which {cut} in mid-stream  "
        f"p50 {percentile(outcomes, 50):.3f} s  p99 {p99:.3f} s  "
        f"longest {percentile(outcomes, 100):.3f} s  slower than the timeout {late}"
    )
    for error, times in Counter(one.error for one in failed).most_common(5):
        print(f"{times:12} {error}")
    return len(failed), p99


@click.command(help=__doc__)
@click.option(
    "--litellm",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    required=True,
    help="A virtual environment that has LiteLLM.",
)
@click.option(
    "--settings", type=json.loads, default="{}", metavar="JSON", help="To change in LiteLLM's router."
)
@click.option("--rate", type=click.IntRange(1, 200), default=20, show_default=True, help="Requests a second.")
@click.option("--seed", type=int, default=0, show_default=True)
def main(litellm: Path, settings: dict[str, object], rate: int, seed: int) -> None:
    restart_in_own_network()
    loads = _load(_WARM_UP_SECONDS, rate, seed + 1), _load(_RUN_SECONDS, rate, seed)
    results = []
    with ExitStack() as stack:
        members = [stack.enter_context(MockMember(name)) for name in "abc"]
        for name, run in (
            (
                "LiteLLM",
                through_litellm(litellm / "bin/python", LITELLM_SETTINGS | settings, members, *loads),
            ),
            ("Saltgate", through_saltgate(members, *loads)),
        ):
            with run as outcomes:
                inflict_faults(members)
                results.append(_report(name, outcomes()))
    (their_errors, their_p99), (errors, p99) = results
    raise SystemExit(not (errors < their_errors and p99 < their_p99))


if __name__ == "__main__":
    main()
