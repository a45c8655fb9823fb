"""Each format's KL divergence beside llama.cpp's, and late in a long context. Exits 1 above a target."""

import bisect
import math
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from benchmarks import peers
from benchmarks.servers import Command
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.evaluation import ModelComparison, windows_of
from saltgate.gateway.config import DEFAULT_MODEL

CONTEXT, LONG_CONTEXT = 512, 4096
COUNTED_AT_THE_END = 1024  # of the long context
MOST_DEFAULT_KL = 0.01
TEXTS = [Path(__file__).parents[1] / "tests/engine/prose.txt", Path(bisect.__file__)]
TEXTS += [Path(__file__).parents[1] / "docs/caching.md"]
FORMATS: dict[str, dict[str, Any]] = {
    "default": {},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "int8, unquantized KV": {"quantization": "int8", "kv_cache_dtype": "none"},
    "int8, fp8 KV": {"quantization": "int8", "kv_cache_dtype": "fp8"},
    "int8, int8 K, int4 V": {"quantization": "int8", "key_cache_dtype": "int8", "value_cache_dtype": "int4"},
    "int8, int4 KV": {"quantization": "int8", "kv_cache_dtype": "int4"},
}


def peer_divergences(source: Path, folder: Path, text: str, scratch: Path) -> dict[str, float]:
    def perplexity(gguf: Path, *options: str | Path) -> str:
        command: Command = [
            source / "build/bin/llama-perplexity",
            "-m",
            gguf,
            "-c",
            str(CONTEXT),
            "-b",
            str(CONTEXT),
        ]
        command += ["--kl-divergence-base", scratch / "logits", *options]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    (scratch / "text").write_text(text)
    perplexity(full := peers.convert(source, folder, "f32", scratch), "--no-escape", "-f", scratch / "text")
    ggufs = {"Q8_0": peers.convert(source, folder, "q8_0", scratch), "Q4_0": peers.to_q4_0(source, full)}
    reports = {name: perplexity(gguf, "--kl-divergence") for name, gguf in ggufs.items()}
    return {name: float(re.findall(r"Mean +KLD: +([0-9.]+)", report)[0]) for name, report in reports.items()}


def divergences(
    model: str, windows: list[list[int]], counted: int, formats: Iterable[str]
) -> dict[str, float]:
    """Prints and returns each format's mean KL over the last `counted` tokens of the windows."""
    context, figures = len(windows[0]), {}
    comparison = ModelComparison(EngineConfig(model=model), windows, lambda: None, context - counted)
    for name in formats:
        result = comparison.with_served(EngineConfig(model=model, **FORMATS[name]))
        figures[name], change = result.mean_kl, result.perplexity / result.full_perplexity - 1
        print(
            f"{name:24}context {context:,}: KL {result.mean_kl:.4f}, top-1 {result.top_1_agreement:.1%}, "
            f"perplexity {change:+.1%}, over {result.tokens:,} tokens ({result.served})",
            flush=True,
        )
    return figures


def whole_windows(model: str, text: str, context: int) -> list[list[int]]:
    windows = windows_of(EngineConfig(model=model), text, context, len(text))
    if len(windows[0]) < context:
        raise SystemExit(f"the model or the text is too short for a context of {context:,} tokens")
    return [one for one in windows if len(one) == context]


@click.command(help=__doc__)
@click.option("--llama-cpp", type=peers.FOLDER, help="Its source, built in build/.")
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id.")
@click.option(
    "--format",
    "chosen",
    type=click.Choice(list(FORMATS)),
    multiple=True,
    show_default="all, and in the long context only the default",
)
@click.option("--only-long", is_flag=True, help="Only the long context.")
def main(llama_cpp: Path | None, model: str, chosen: tuple[str, ...], only_long: bool) -> None:
    if llama_cpp and only_long:
        raise click.UsageError("llama.cpp is compared only in the short context")
    text, theirs, short = "".join(path.read_text() for path in TEXTS), {}, {}
    if llama_cpp:
        with tempfile.TemporaryDirectory() as scratch:
            theirs = peer_divergences(llama_cpp, Checkpoint.locate(model).folder, text, Path(scratch))
        print(*(f"llama.cpp {name:14}KL {kl:.4f}" for name, kl in theirs.items()), sep="\n")
    if not only_long:  # llama.cpp reads whole windows, and counts the second half of each
        short = divergences(model, whole_windows(model, text, CONTEXT), CONTEXT // 2, chosen or FORMATS)
    first_window = whole_windows(model, text, LONG_CONTEXT)[:1]
    long = divergences(model, first_window, COUNTED_AT_THE_END, chosen or ["default"])
    default = max(one.get("default", 0) for one in (short, long))
    raise SystemExit(default > MOST_DEFAULT_KL or short.get("int4", 0) > theirs.get("Q4_0", math.inf))


if __name__ == "__main__":
    main()
