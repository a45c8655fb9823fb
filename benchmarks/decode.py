"""One stream's decode speed through the gateway, over llama-server's with Q8_0. Exits 1 if it is below 1."""

import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import httpx

from benchmarks import servers
from engine import machine
from engine.checkpoint import Checkpoint
from gateway.config import DEFAULT_MODEL

PROMPT_TOKENS = 128
OUTPUT_TOKENS = 96
WORD_TOKEN = 1000  # forced, because a token that is half a character would send no event


def decode_speed(endpoint: servers.Endpoint, model: str, seed: int) -> float:
    """Tokens a second, from the first text to the end of the stream, so that settling is counted too."""
    body = {
        "model": model,
        "prompt": random.Random(seed).choices(range(1000, 30_000), k=PROMPT_TOKENS),
        "max_tokens": OUTPUT_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "logit_bias": {str(WORD_TOKEN): 100},
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"authorization": f"Bearer {endpoint.key}"}
    url = f"{endpoint.url}/v1/completions"
    with httpx.stream("POST", url, json=body, headers=headers, timeout=120, trust_env=False) as response:
        response.raise_for_status()
        arrivals = [
            (time.perf_counter(), line) for line in response.iter_lines() if line.startswith("data: {")
        ]
    # One event for each token, or the first would not mark the end of the prefill.
    generated = json.loads(arrivals[-1][1].removeprefix("data: "))["usage"]["completion_tokens"]
    if generated != OUTPUT_TOKENS or len(arrivals) < OUTPUT_TOKENS:
        raise SystemExit(f"{url} streamed {generated} tokens in {len(arrivals)} events")
    return (OUTPUT_TOKENS - 1) / (arrivals[-1][0] - arrivals[0][0])


@click.command(help=__doc__)
@click.option(
    "--llama-cpp",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    required=True,
    help="llama.cpp's source, with llama-server built in build/.",
)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id.")
@click.option("--rounds", type=click.IntRange(1, 50), default=5, show_default=True)
def main(llama_cpp: Path, model: str, rounds: int) -> None:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gguf = servers.convert_to_q8_0(llama_cpp, Checkpoint.locate(model).folder, scratch / "model.gguf")
        _, tenant = stack.enter_context(servers.saltgate(scratch, "--model", model)).new_tenant()
        endpoints = {"Saltgate int8": tenant}
        for setting in ("off", "on"):
            peer = servers.llama_server(llama_cpp, gguf, machine.usable_cores(), setting)
            endpoints[f"llama-server Q8_0, flash attention {setting}"] = stack.enter_context(peer)

        # They take turns, so that noise on the machine falls on all alike. Round 0 warms them up.
        speeds: dict[str, list[float]] = {name: [] for name in endpoints}
        for seed in range(rounds + 1):
            for name, endpoint in endpoints.items():
                time.sleep(0.5)  # lets the previous server's threads stop spinning
                speeds[name].append(decode_speed(endpoint, model, seed))

    for name, (_, *runs) in speeds.items():
        print(f"{name:42} {statistics.median(runs):6.1f} tokens/s  ({min(runs):.1f} to {max(runs):.1f})")
    ours, *peers = (statistics.median(runs[1:]) for runs in speeds.values())
    print(f"Ratio to the better peer: {ours / max(peers):.2f}")
    raise SystemExit(ours < max(peers))


if __name__ == "__main__":
    main()
