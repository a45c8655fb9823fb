"""The products that Saltgate is measured against, each on loopback for the length of a `with` block."""

import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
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
def llama_server(
    source: Path, gguf: Path, threads: int, flash_attention: str, kv_tokens: int, scratch: Path
) -> Iterator[Endpoint]:
    command: Command = [source / "build/bin/llama-server", "--model", gguf, "--host", "127.0.0.1"]
    command += ["-t", str(threads), "-c", str(kv_tokens), "-np", "16", "-kvu", "-fa", flash_attention]
    # No prompt comes twice. With no cache at all it would keep idle slots' tokens, and attend over them.
    command += ["--cache-ram", "1"]
    with running(command, "/health", scratch / "llama.log") as (url, _):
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


def convert(source: Path, model_folder: Path, kind: str, folder: Path) -> Path:
    if find_spec("sentencepiece") is None:
        raise SystemExit("llama.cpp's converter needs sentencepiece: pip install sentencepiece")
    command: Command = [sys.executable, source / "convert_hf_to_gguf.py", model_folder, "--outtype", kind]
    return _made_once(folder / f"{kind}.gguf", lambda output: [*command, "--outfile", output])


def to_q4_0(source: Path, gguf: Path) -> Path:
    program = source / "build/bin/llama-quantize"
    return _made_once(gguf.with_name("q4_0.gguf"), lambda output: [program, gguf, output, "Q4_0"])


def export_to_openvino(environment: Path, model_folder: Path, weights: str, folder: Path) -> Path:
    command: Command = [environment / "bin/optimum-cli", "export", "openvino", "--model", model_folder]
    command += ["--task", "text-generation-with-past", "--weight-format", weights]
    return _made_once(folder / f"openvino-{weights}", lambda output: [*command, output])


def _made_once(path: Path, command_for: Callable[[Path], Command]) -> Path:
    """Unless `path` exists, runs a command that writes it. One that is interrupted leaves nothing there."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            command = command_for(output := Path(scratch, path.name))
            if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise SystemExit(f"{path.name} could not be made:\n{result.stderr}")
            output.rename(path)
    return path


@contextmanager
def openvino(
    environment: Path, exported: Path, threads: int, kv_tokens: int, scratch: Path
) -> Iterator[Endpoint]:
    script = Path(__file__).with_name("openvino_server.py")
    command: Command = [environment / "bin/python", "-P", script, exported]
    command += ["--threads", str(threads), "--kv-tokens", str(kv_tokens)]
    with running(command, "/health", scratch / "openvino.log") as (url, _):
        yield Endpoint(url)


@contextmanager
def vllm(
    environment: Path, model_folder: Path, model: str, dtype: str, kv_bytes: int, scratch: Path
) -> Iterator[Endpoint]:
    command: Command = [environment / "bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--host", "127.0.0.1", "--model", model_folder, "--served-model-name", model]
    command += ["--dtype", dtype, "--max-model-len", "auto"]
    variables = {
        "LD_PRELOAD": " ".join(map(str, environment.glob("lib/libiomp5.so"))),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": str(math.ceil(kv_bytes / 2**30)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    with running(command, "/health", scratch / "vllm.log", variables) as (url, _):
        yield Endpoint(url)
