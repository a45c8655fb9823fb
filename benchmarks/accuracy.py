"""The KL divergence of each format beside llama.cpp's, on the same tokens. Exits 1 above a target."""

import bisect
import re
import subprocess
import tempfile
from pathlib import Path

import click

from benchmarks import peers
from benchmarks.servers import Command
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.evaluation import ModelComparison, windows_of
from saltgate.gateway.config import DEFAULT_MODEL

CONTEXT = 512
MOST_INT8_KL = 0.01
TEXTS = [Path(__file__).parents[1] / "tests/engine/prose.txt", Path(bisect.__file__)]
TEXTS += [Path(__file__).parents[1] / "docs/caching.md"]
FORMATS = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "int8, int8 KV": {"quantization": "int8", "kv_cache_dtype": "int8"},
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


@click.command(help=__doc__)
@click.option("--llama-cpp", type=peers.FOLDER, required=True, help="Its source, built in build/.")
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id.")
@click.option("--format", "chosen", type=click.Choice(list(FORMATS)), multiple=True, default=list(FORMATS))
def main(llama_cpp: Path, model: str, chosen: tuple[str, ...]) -> None:
    text, config = "".join(path.read_text() for path in TEXTS), EngineConfig(model=model)
    with tempfile.TemporaryDirectory() as scratch:
        figures = peer_divergences(llama_cpp, Checkpoint.locate(model).folder, text, Path(scratch))
    # llama.cpp reads whole windows, and counts the second half of each.
    windows = [one for one in windows_of(config, text, CONTEXT, len(text)) if len(one) == CONTEXT]
    comparison = ModelComparison(config, windows, on_window=lambda: None, first_counted=CONTEXT // 2)
    print(*(f"llama.cpp {name:14}KL {kl:.4f}" for name, kl in figures.items()), sep="\n")
    for name in chosen:
        result = comparison.with_served(EngineConfig(model=model, **FORMATS[name]))  # type: ignore[arg-type]
        figures[name], change = result.mean_kl, result.perplexity / result.full_perplexity - 1
        print(
            f"{name:24}KL {result.mean_kl:.4f}, top-1 {result.top_1_agreement:.1%}, "
            f"perplexity {change:+.1%}, over {result.tokens:,} tokens"
        )
    raise SystemExit(figures.get("int8", 0) > MOST_INT8_KL or figures.get("int4", 0) > figures["Q4_0"])


if __name__ == "__main__":
    main()
