"""Embeddings a second through the gateway, beside sentence-transformers, fastembed and llama-server.

Each peer runs with the fastest of several settings. Exits 1 below the target, or if the vectors differ.
"""

import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import click
import numpy as np
import psutil
from tokenizers import Tokenizer

from benchmarks import peers, servers
from benchmarks.embedders import Embedder, Vectors, in_a_library, over_http
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.devices import machine

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
SALTGATE, REFERENCE = "Saltgate", "sentence-transformers"
TARGET = 1.5
LEAST_COSINE = 0.99
LEAST_PEER_COSINE = 0.9  # a peer may round coarsely, but below this it has computed something else
SHORTEST, LONGEST = 8, 256  # tokens, with the two special ones
TRIAL_TEXTS = 256


class Round(NamedTuple):
    speed: float  # embeddings a second
    processor_ms: float  # for each
    vectors: Vectors


def mixed_texts(tokenizer: Tokenizer, count: int, seed: int) -> list[str]:
    """Passages of Python's language reference, of log-uniform lengths. None needs truncating."""
    words, chance, texts = " ".join(topics.values()).split(), random.Random(seed), []
    words = [word for word in words if len(word) < 25]  # without the rules of tables and headings
    for _ in range(count):
        room = round(math.exp(chance.uniform(math.log(SHORTEST), math.log(LONGEST)))) - 2
        start = chance.randrange(len(words) - room)
        passage = " ".join(words[start : start + room])
        _, end = tokenizer.encode(passage, add_special_tokens=False).offsets[:room][-1]
        texts.append(passage[:end])
    return texts


def timed(embedder: Embedder, texts: list[str]) -> Round:
    time.sleep(0.3)  # lets the previous one's threads stop spinning
    used, began = embedder.processor_seconds(), time.perf_counter()
    vectors = embedder.embed(texts)
    speed = len(texts) / (time.perf_counter() - began)
    return Round(speed, (embedder.processor_seconds() - used) / len(texts) * 1000, vectors)


def fastest(name: str, candidates: Sequence[Embedder], texts: list[str]) -> Embedder:
    for one in candidates:
        one.embed(texts[:16])  # to warm it up
    speeds = [timed(one, texts).speed for one in candidates]
    for one, speed in zip(candidates, speeds, strict=True):
        print(f"Trial of {name}, {one.settings}: {speed:.0f} a second", flush=True)
    return candidates[speeds.index(max(speeds))]


def library_setups(stack: ExitStack, python: Path, model: str, file: str | None) -> Iterator[Embedder]:
    """One process on all the cores, and one on each."""
    cores = machine.usable_cores()
    for processes, threads in dict.fromkeys([(1, cores), (cores, 1)]):
        sizes = (1, 4, 16) if file else (8, 32)
        yield from stack.enter_context(in_a_library(python, model, file, processes, threads, sizes))


def llama_setups(stack: ExitStack, source: Path, folder: Path, scratch: Path) -> Iterator[Embedder]:
    ggufs = {kind: peers.convert(source, folder, kind, scratch) for kind in ("q8_0", "f16")}
    for kind, flash_attention in product(ggufs, ("off", "on")):
        server = peers.llama_embedder(source, ggufs[kind], machine.usable_cores(), flash_attention, LONGEST)
        endpoint, pid = stack.enter_context(server)
        settings = f"{kind.upper()}, flash attention {flash_attention}"
        yield stack.enter_context(over_http(settings, endpoint, MODEL, psutil.Process(pid)))


def least_cosine(rounds: Sequence[Round], expected: Sequence[Round]) -> float:
    one, other = (np.concatenate([each.vectors for each in side]) for side in (rounds, expected))
    return float(((one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)).min())


def report(embedders: Mapping[str, Embedder], rounds: Mapping[str, Sequence[Round]]) -> bool:
    """Prints the results, and returns whether they meet the targets."""
    speeds = {name: statistics.median(one.speed for one in own) for name, own in rounds.items()}
    cosines = {name: least_cosine(own, rounds[REFERENCE]) for name, own in rounds.items()}
    for name, own in rounds.items():
        each = ", ".join(f"{one.speed:.0f}" for one in own)
        processor_ms = statistics.median(one.processor_ms for one in own)
        print(
            f"{name:22}{embedders[name].settings:30}{speeds[name]:6.0f} a second ({each}); "
            f"{processor_ms:.1f} ms of processor time each; least cosine {cosines[name]:.4f}"
        )
    ratios = {name: speeds[SALTGATE] / speed for name, speed in speeds.items() if name != SALTGATE}
    for name, ratio in ratios.items():
        print(f"Saltgate over {name}: {ratio:.2f} (target {TARGET})")
    do_agree = cosines[SALTGATE] >= LEAST_COSINE and min(cosines.values()) >= LEAST_PEER_COSINE
    return do_agree and min(ratios.values()) >= TARGET


@click.command(help=__doc__)
@click.option("--fastembed", type=peers.FOLDER, help="A virtual environment that has fastembed.")
@click.option("--llama-cpp", type=peers.FOLDER, help="Its source, with llama-server built in build/.")
@click.option(
    "--texts", "count", type=click.IntRange(32), default=1024, show_default=True, help="In a round."
)
@click.option("--rounds", type=click.IntRange(1, 50), default=3, show_default=True)
def main(fastembed: Path | None, llama_cpp: Path | None, count: int, rounds: int) -> None:
    folder = Checkpoint.locate(MODEL).folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    trial, *loads = (
        mixed_texts(tokenizer, size, seed)
        for seed, size in enumerate([min(count, TRIAL_TEXTS), *[count] * rounds])
    )
    lengths = [len(one) for texts in loads for one in tokenizer.encode_batch(texts)]
    print(f"Texts of {min(lengths)} to {max(lengths)} tokens, {statistics.mean(lengths):.0f} on average")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gateway = stack.enter_context(servers.saltgate(scratch, "--model", MODEL))
        _, endpoint = gateway.new_tenant(credit="100")
        ours = stack.enter_context(over_http("default settings", endpoint, MODEL, gateway.process))
        setups = {SALTGATE: iter([ours]), REFERENCE: library_setups(stack, Path(sys.executable), MODEL, None)}
        if fastembed:
            for kind, file in ONNX_FILES.items():
                setups[f"fastembed {kind}"] = library_setups(
                    stack, fastembed / "bin/python", ONNX_MODEL, file
                )
        if llama_cpp:
            setups["llama-server"] = llama_setups(stack, llama_cpp, folder, scratch)
        embedders = {name: fastest(name, list(own), trial) for name, own in setups.items()}
        results: dict[str, list[Round]] = {name: [] for name in embedders}
        # They take turns, so that noise on the machine falls on all alike.
        for texts, name in product(loads, embedders):
            results[name].append(timed(embedders[name], texts))
    raise SystemExit(not report(embedders, results))


if __name__ == "__main__":
    main()
