"""Tokens a second through the gateway with each drafter, over those with none. Exits 1 below a target."""

import asyncio
import random
import secrets
import statistics
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import servers
from saltgate.engine.weights.store import default_folder
from saltgate.gateway.bench.load import Target, run_load
from saltgate.gateway.bench.traffic import Body, Synthetic

LEAST_RATIO = 0.95

_CODE = '''def merge_intervals(items):
    """Merge overlapping intervals, and return them in order."""
    if not items:
        return []
    items = sorted(items, key=lambda pair: pair[0])
    merged = [list(items[0])]
    for start, stop in items[1:]:
        if start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return [tuple(pair) for pair in merged]
'''
_NOTICE = (
    "The harbour office will be closed on Monday while the roof is mended. Boats that arrive that day should "
    "tie up at the north quay and leave their papers in the box by the gate. Fuel can still be bought at the "
    "pump, but only by card. If you need water or power, call the number on the board and someone will come "
    "within the hour."
)
_EDITS = (
    f"Rename the parameter `items` to `intervals`. Reply with the code only.\n\n```python\n{_CODE}```",
    f"Repeat this notice word for word, but change Monday to Friday.\n\n{_NOTICE}",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Give me some advice for a first job interview.",
    "What is the difference between a list and a tuple in Python?",
    "Write a short story about a lighthouse keeper.",
)


def _chats(texts: tuple[str, ...], max_tokens: int, temperature: float = 0) -> list[Body]:
    return [
        {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": max_tokens,
            "temperature": temperature,
        }
        for text in texts
    ]


class Workload(NamedTuple):
    """With one stream, the speed is from the first token on. `targets` are by drafter."""

    bodies: list[Body]
    streams: int
    targets: dict[str, float]

    def speeds(self, servers: dict[str, Target], turns: random.Random) -> dict[str, float]:
        """The servers take turns at each request, since the machine's speed drifts by more than 5%."""
        tokens, seconds = Counter[str](), dict.fromkeys(servers, 0.0)
        for start in range(0, len(self.bodies), self.streams):
            for name in turns.sample(list(servers), len(servers)):
                own_tokens, own_seconds = _send(servers[name], self.bodies[start : start + self.streams])
                tokens[name] += own_tokens
                seconds[name] += own_seconds
        return {name: tokens[name] / seconds[name] for name in servers}


def _send(target: Target, bodies: list[Body]) -> tuple[int, float]:
    """Each under a new salt, so that none is guessed from an earlier one."""
    salted = [body | {"cache_salt": secrets.token_hex()} for body in bodies]
    outcomes = asyncio.run(run_load(target, salted, concurrency=len(bodies)))
    if errors := [one.error for one in outcomes if one.error]:
        raise SystemExit(errors[0])
    tokens, ended = (
        sum(one.tokens.output for one in outcomes if one.tokens),
        max(one.ended for one in outcomes),
    )
    return (tokens, ended) if len(bodies) > 1 else (tokens - 1, ended - (outcomes[0].first_token or 0))


_RANDOM = Synthetic(input_tokens=range(16, 17), output_tokens=range(32, 33), as_token_ids=True)
WORKLOADS = {
    "edit": Workload(_chats(_EDITS, 160), 1, {"ngram": 2, "suffix": 2}),
    "chat": Workload(_chats(_QUESTIONS, 48), 1, {"draft": 1.5}),
    "noise": Workload([body | {"temperature": 2, "top_p": 1} for body in _RANDOM.bodies(3, 0)], 1, {}),
    "4 streams": Workload(_chats(_QUESTIONS, 48), 4, {}),
    "16 streams": Workload(_chats(_QUESTIONS * 4, 24), 16, {}),
}


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True)
@click.option("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option(
    "--workload", "chosen", type=click.Choice(list(WORKLOADS)), multiple=True, default=list(WORKLOADS)
)
@click.option("--rounds", type=click.IntRange(1, 50), default=3, show_default=True)
def main(model: str, draft_model: str, chosen: tuple[str, ...], rounds: int) -> None:
    is_met, targets, turns = True, {}, random.Random(0)
    with ExitStack() as stack:
        for drafter in ("off", "ngram", "suffix", "draft"):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            options = ["--model", model, "--speculative", drafter, "--kv-cache-tokens", "4096"]
            options += [
                "--weights-dir",
                str(default_folder()),
                *["--draft-model", draft_model] * (drafter == "draft"),
            ]
            endpoint = stack.enter_context(servers.saltgate(scratch, *options)).new_tenant()[1]
            targets[drafter] = Target(f"{endpoint.url}/v1", endpoint.key, model)
            _send(targets[drafter], _chats(_EDITS[1:], 32))
        for name in chosen:
            workload = WORKLOADS[name]
            runs = [workload.speeds(targets, turns) for _ in range(rounds)]
            for drafter in targets:
                ratio, own = (
                    statistics.median(one[drafter] / one["off"] for one in runs),
                    [one[drafter] for one in runs],
                )
                is_met &= ratio >= (wanted := workload.targets.get(drafter, LEAST_RATIO))
                each = ", ".join(f"{one:.1f}" for one in own)
                print(
                    f"{name:12}{drafter:8}{ratio:.2f} (target {wanted}); tokens a second: {each}",
                    flush=True,
                )
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
