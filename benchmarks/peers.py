"""The products that Saltgate is measured against, each on loopback for the length of a `with` block."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import click

from benchmarks.servers import Command, Endpoint, running

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@contextmanager
def litellm(program: Path, upstream: Endpoint, model: str, scratch: Path) -> Iterator[Endpoint]:
    """One worker, with a master key and no database, so it bills nothing."""
    key, config = f"sk-{secrets.token_hex()}", scratch / "litellm.yaml"
    route = {"model": f"openai/{model}", "api_base": f"{upstream.url}/v1", "api_key": upstream.key}
    settings = {
        "model_list": [{"model_name": model, "litellm_params": route}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": key},
    }
    config.write_text(json.dumps(settings))
    command: Command = [program, "--config", config, "--host", "127.0.0.1", "--num_workers", "1"]
    variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    with running(command, "/health/liveliness", scratch / "litellm.log", variables) as (url, _):
        yield Endpoint(url, key)


@contextmanager
def llama_server(source: Path, gguf: Path, threads: int, flash_attention: str) -> Iterator[Endpoint]:
    command: Command = [source / "build/bin/llama-server", "--model", gguf, "--host", "127.0.0.1"]
    command += ["-t", str(threads), "-c", "16384", "-np", "16", "-kvu", "-fa", flash_attention]
    with running(command, "/health", gguf.with_suffix(f".{flash_attention}.log")) as (url, _):
        yield Endpoint(url)


@contextmanager
def llama_embedder(
    source: Path, gguf: Path, threads: int, flash_attention: str, longest: int
) -> Iterator[tuple[Endpoint, int]]:
    """With its process id. Its attention spans a whole batch, so a batch just holds the `longest` input."""
    command: Command = [
        source / "build/bin/llama-server",
        "--model",
        gguf,
        "--host",
        "127.0.0.1",
        "--embedding",
    ]
    command += [
        "-t",
        str(threads),
        "-b",
        str(longest),
        "-ub",
        str(longest),
        "-c",
        str(16 * longest),
        "-np",
        "8",
    ]
    command += ["-kvu", "--cache-ram", "0", "--log-disable", "-fa", flash_attention]
    with running(command, "/health", gguf.with_suffix(f".{flash_attention}.log")) as (url, pid):
        yield Endpoint(url), pid


def convert(source: Path, model_folder: Path, kind: str, scratch: Path) -> Path:
    if find_spec("sentencepiece") is None:
        raise SystemExit("llama.cpp's converter needs sentencepiece: pip install sentencepiece")
    converter, gguf = source / "convert_hf_to_gguf.py", scratch / f"{kind}.gguf"
    subprocess.run(
        [sys.executable, converter, model_folder, "--outtype", kind, "--outfile", gguf],
        check=True,
        capture_output=True,
    )
    return gguf


def to_q4_0(source: Path, gguf: Path) -> Path:
    quantized = gguf.with_name("q4_0.gguf")
    subprocess.run(
        [source / "build/bin/llama-quantize", gguf, quantized, "Q4_0"], check=True, capture_output=True
    )
    return quantized


@contextmanager
def vllm(environment: Path, model_folder: Path, model: str, scratch: Path) -> Iterator[Endpoint]:
    command: Command = [environment / "bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--host", "127.0.0.1", "--model", model_folder, "--served-model-name", model]
    variables = {
        "LD_PRELOAD": " ".join(map(str, environment.glob("lib/libiomp5.so"))),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    with running(command, "/health", scratch / "vllm.log", variables) as (url, _):
        yield Endpoint(url)
