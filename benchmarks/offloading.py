"""Bytes of weights read from off the device for each token, with Granite and several kinds of placement.

They are counted and not timed, since the page cache makes a mapped file look as fast as memory. Placement
does not change the routing, so one run's reads of each expert give the figures for all fixed placements.
"""

from collections.abc import Sequence
from typing import NamedTuple

import click
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from saltgate.engine.config import EngineConfig
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.loading.loader import assemble
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import Finished, Generate
from saltgate.engine.offloading.budget import GIB
from saltgate.engine.offloading.experts import PlacedExperts
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.sampling_params import SamplingParams

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_EARLIER = (
    "Why is the sky blue at noon and red at dusk?",
    "Write a Python function that merges two sorted lists.",
    "Suggest a week of cheap vegetarian dinners.",
    "What caused the French Revolution?",
    "A shop takes 15% off a coat that costs 240 euros. What does it cost now? Show each step.",
    "Write an email that declines a meeting politely.",
    "Tell a short story about a lighthouse keeper.",
    "How does an index make a database query faster?",
    "¿Qué debo ver en Sevilla en un fin de semana?",
    "What is the difference between a bond and a share?",
)
_UNSEEN = {
    "One stream": (
        "How do bees find their way home?",
        "Write a shell script that renames photos by their date.",
        "My bicycle's chain keeps slipping. What should I check?",
        "Summarize the plot of Macbeth.",
        "Prove that the square root of two is irrational.",
        "Wie funktioniert eine Wärmepumpe?",
    ),
    "Eight streams": (
        "What are the rules of offside in football?",
        "Write a SQL query for each customer's latest order.",
        "Give me a packing list for a winter hike.",
        "Why did the Hanseatic League decline?",
        "Write a limerick about a forgetful cat.",
        "How does insulin regulate blood sugar?",
        "Explique les règles de la pétanque.",
        "What should a rental contract say about repairs?",
    ),
}


class Traffic(NamedTuple):
    tokens: int
    steps: int
    reads: NDArray[np.int64]  # of each expert
    bytes_read: int
    swaps: int


def placed_experts(core: EngineCore) -> PlacedExperts:
    runner = core._runner
    assert isinstance(runner, ModelRunner)
    assert runner.model.offloader
    return runner.model.offloader.placed


class Offloaded:
    """An engine in int8 on the CPU, with a share of its experts `resident`."""

    def __init__(self, model: str, resident: float, threads: int | None = None) -> None:
        config = EngineConfig(
            model=model,
            device="cpu",
            quantization="int8",
            threads=threads,
            speculative="off",
            kv_cache_tokens=4096,
        )
        self.sizes = ModelSource(config).offloadable
        config = replace(config, cpu_offload_gb=self.sizes["experts"] * (1 - resident) / GIB)
        self.core = assemble(config, ModelSource(config))
        self.placed = placed_experts(self.core)

    def serve(self, questions: Sequence[str], streams: int, length: int) -> Traffic:
        core, placed, tokens, steps = self.core, self.placed, 0, 0
        reads, bytes_read, swaps = placed.reads, placed.bytes_read, placed.swaps
        sampling, waiting = SamplingParams(max_tokens=length, temperature=0), list(questions)
        while waiting or core.request_count:
            while waiting and core.request_count < streams:
                chat = [{"role": "user", "content": (question := waiting.pop(0))}]
                core.add(Generate(question, core.tokenizer.encode_chat(chat, 1024), sampling, b""))
            tokens += sum(one.output_tokens for one in core.step() if isinstance(one, Finished))
            steps += core.is_computing
        bytes_read, swaps = placed.bytes_read - bytes_read, placed.swaps - swaps
        return Traffic(tokens, steps, placed.reads - reads, bytes_read, swaps)


def bytes_a_token(engine: Offloaded, earlier: Traffic, traffic: Traffic) -> dict[str, float]:
    """For each placement. All keep the same number of bytes resident."""
    experts, reads = engine.placed.experts, traffic.reads
    size, offloaded = experts[0].size, sum(not one.is_resident for one in experts)
    all_matrices = sum(engine.sizes.values())
    all_read = reads.sum() * size + traffic.steps * (all_matrices - engine.sizes["experts"])
    totals = {
        "Whole layers": all_read * (offloaded * size / all_matrices),
        "The experts of whole layers": reads[:offloaded].sum() * size,
        "Experts, fixed by the earlier prompts": reads[earlier.reads.argsort()[:offloaded]].sum() * size,
        "Experts, following the routing": traffic.bytes_read,
        "Experts, fixed with hindsight": np.sort(reads)[:offloaded].sum() * size,
    }
    return {name: float(total) / traffic.tokens for name, total in totals.items()}


@click.command(help=__doc__)
@click.option("--model", default=MODEL, help="A mixture of experts.")
@click.option("--resident", default=0.25, type=click.FloatRange(0, 1, max_open=True), help="Of its experts.")
@click.option("--tokens", default=96, help="In a reply, at most.")
@click.option("--threads", type=int)
def main(model: str, resident: float, tokens: int, threads: int | None) -> None:
    engine = Offloaded(model, resident, threads)
    click.echo(engine.core.info.description)
    earlier = engine.serve(_EARLIER, 1, tokens)
    click.echo(f"Earlier prompts: {earlier.tokens} tokens, {earlier.swaps} swaps")
    for (name, questions), streams in zip(_UNSEEN.items(), (1, 8), strict=True):
        traffic = engine.serve(questions, streams, tokens)
        click.echo(f"{name}: {traffic.tokens} tokens, {traffic.swaps} swaps")
        for placement, size in bytes_a_token(engine, earlier, traffic).items():
            click.echo(f"  {placement:40} {size / 1e6:7.1f} MB a token")


if __name__ == "__main__":
    main()
