"""The servers under test, each on loopback for the length of a `with` block."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import httpx

_START_SECONDS = 300


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = "none"


@contextmanager
def saltgate(model: str, scratch: Path) -> Iterator[Endpoint]:
    """With its defaults, as `make run` starts it: keys, prices and durable billing are all on."""
    program = Path(sys.executable).with_name("saltgate")
    command: list[str | Path] = [program, "serve", "--model", model, "--data-dir", scratch]
    log = scratch / "saltgate.log"
    with _running(command, "/health/ready", log) as url:
        print(*re.findall(r"Serving .*", log.read_text()))
        [key] = re.findall(r"Demo tenant key: (\S+)", log.read_text())
        yield Endpoint(url, key)


@contextmanager
def llama_server(source: Path, gguf: Path, threads: int, flash_attention: str) -> Iterator[Endpoint]:
    command: list[str | Path] = [source / "build/bin/llama-server", "--model", gguf, "--host", "127.0.0.1"]
    command += ["-t", str(threads), "-c", "16384", "-np", "16", "-kvu", "-fa", flash_attention]
    with _running(command, "/health", gguf.with_suffix(f".{flash_attention}.log")) as url:
        yield Endpoint(url)


def convert_to_q8_0(source: Path, model_folder: Path, gguf: Path) -> Path:
    if find_spec("sentencepiece") is None:
        raise SystemExit("llama.cpp's converter needs sentencepiece: pip install sentencepiece")
    converter = source / "convert_hf_to_gguf.py"
    subprocess.run(
        [sys.executable, converter, model_folder, "--outtype", "q8_0", "--outfile", gguf], check=True
    )
    return gguf


@contextmanager
def _running(command: list[str | Path], health_path: str, log: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    # None of the operator's own settings: they could point at a real database.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SALTGATE_")}
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*command, "--port", str(port)], cwd=log.parent, env=environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(url + health_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200
    return False
