"""Tokens a second through the gateway with each drafter, over those with none. Exits 1 below a target."""

import asyncio
import json
import random
import secrets
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import servers
from saltgate.engine.weights.store import default_folder
from saltgate.gateway.bench.load import Target, run_load
from saltgate.gateway.bench.traffic import Body, Synthetic

LEAST_RATIO = 0.95
_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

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


class Measured(NamedTuple):
    tokens: float
    seconds: float
    accepted_drafts: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    @property
    def tokens_a_step(self) -> float:
        """Of each stream."""
        return self.tokens / (self.tokens - self.accepted_drafts)


class Workload(NamedTuple):
    """With one stream, the speed is from the first token on. `targets` are by drafter."""

    bodies: list[Body]
    streams: int
    targets: dict[str, float]
    least_tokens_a_step: float = 0

    def run(self, servers: dict[str, Target], turns: random.Random) -> dict[str, Measured]:
        """The servers take turns at each request, since the machine's speed drifts by more than 5%."""
        sent: dict[str, list[Measured]] = {name: [] for name in servers}
        for start in range(0, len(self.bodies), self.streams):
            for name in turns.sample(list(servers), len(servers)):
                sent[name].append(_send(servers[name], self.bodies[start : start + self.streams]))
        return {name: Measured(*map(sum, zip(*own, strict=True))) for name, own in sent.items()}


def _send(target: Target, bodies: list[Body]) -> Measured:
    """Each under a new salt, so that none is guessed from an earlier one."""
    salted = [body | {"cache_salt": secrets.token_hex()} for body in bodies]
    outcomes = asyncio.run(run_load(target, salted, concurrency=len(bodies)))
    if errors := [one.error for one in outcomes if one.error]:
        raise SystemExit(errors[0])
    tokens, ended = (
        sum(one.tokens.output for one in outcomes if one.tokens),
        max(one.ended for one in outcomes),
    )
    if len(bodies) == 1:
        tokens, ended = tokens - 1, ended - (outcomes[0].first_token or 0)
    return Measured(tokens, ended, sum(one.accepted_drafts for one in outcomes))


_RANDOM = Synthetic(input_tokens=range(16, 17), output_tokens=range(32, 33), as_token_ids=True)
WORKLOADS = {
    "edit": Workload(_chats(_EDITS, 160), 1, {"ngram": 2, "suffix": 2}),
    "chat": Workload(_chats(_QUESTIONS, 48), 1, {"draft": 1.5}),
    "noise": Workload([body | {"temperature": 2, "top_p": 1} for body in _RANDOM.bodies(3, 0)], 1, {}),
    "4 streams": Workload(_chats(_QUESTIONS, 48), 4, {}),
    "16 streams": Workload(_chats(_QUESTIONS * 4, 24), 16, {}),
}
_HELD_OUT = tuple((Path(__file__).parent / "prompts/held-out.txt").read_text().splitlines())
HEAD_WORKLOADS = {
    "chat": Workload(_chats(_HELD_OUT, 96), 1, {"eagle3": 1.3}, least_tokens_a_step=1.6),
    "16 streams": Workload(_chats(_HELD_OUT[:16], 96), 16, {}),
}


@click.command(help=__doc__)
@click.option("--model", show_default=f"the head's, or {_MODEL}")
@click.option("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option(
    "--head",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Measures only this EAGLE-3 head, on chat prompts that `saltgate distill` did not train on.",
)
@click.option("--workload", "chosen", type=click.Choice(list(WORKLOADS)), multiple=True, show_default="all")
@click.option("--rounds", type=click.IntRange(1, 50), default=3, show_default=True)
def main(
    model: str | None, draft_model: str, head: Path | None, chosen: tuple[str, ...], rounds: int
) -> None:
    workloads, drafters = WORKLOADS, {"off": None, "ngram": None, "suffix": None, "draft": draft_model}
    if head:
        workloads, drafters = HEAD_WORKLOADS, {"off": None, "eagle3": str(head)}
        model = (
            model
            or json.loads((head / "config.json").read_text())["speculators_config"]["verifier"][
                "name_or_path"
            ]
        )
    if others := set(chosen) - set(workloads):
        raise click.UsageError(f"a head has no workload {min(others)!r}")
    is_met, turns = True, random.Random(0)
    with ExitStack() as stack:
        running = {name: _start(stack, model or _MODEL, name, source) for name, source in drafters.items()}
        for name in chosen or workloads:
            runs = [workloads[name].run(running, turns) for _ in range(rounds)]
            for drafter in running:
                is_met &= _report(name, workloads[name], drafter, runs)
    raise SystemExit(not is_met)


def _start(stack: ExitStack, model: str, drafter: str, draft_model: str | None) -> Target:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    options = ["--model", model, "--speculative", drafter, "--kv-cache-tokens", "4096"]
    options += [
        "--weights-dir",
        str(default_folder()),
        *(["--draft-model", draft_model] if draft_model else []),
    ]
    endpoint = stack.enter_context(servers.saltgate(scratch, *options)).new_tenant()[1]
    target = Target(f"{endpoint.url}/v1", endpoint.key, model)
    _send(target, _chats(_EDITS[1:], 32))
    return target


def _report(name: str, workload: Workload, drafter: str, runs: list[dict[str, Measured]]) -> bool:
    """Prints a drafter's line, and returns whether it met its targets."""
    ratio = statistics.median(one[drafter].speed / one["off"].speed for one in runs)
    tokens_a_step = statistics.median(one[drafter].tokens_a_step for one in runs)
    wanted, least = (
        workload.targets.get(drafter, LEAST_RATIO),
        workload.least_tokens_a_step * (drafter != "off"),
    )
    print(
        f"{name:12}{drafter:8}{ratio:.2f} (target {wanted}); tokens a step: {tokens_a_step:.2f}"
        + (f" (target {least})" if least else "")
        + f"; tokens a second: {', '.join(f'{one[drafter].speed:.1f}' for one in runs)}",
        flush=True,
    )
    return ratio >= wanted and tokens_a_step >= least


if __name__ == "__main__":
    main()
