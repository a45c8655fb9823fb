"""The servers under test, each on loopback for the length of a `with` block."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
import psutil

from harness.programs import free_port

SALTGATE = Path(sys.executable).with_name("saltgate")

_START_SECONDS = 300

Command = list[str | Path]


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = "none"


@dataclass(frozen=True)
class Saltgate:
    url: str
    admin_key: str
    process: psutil.Process
    log: Path

    def admin(self, method: str, path: str, **options: Any) -> Any:
        headers = {"authorization": f"Bearer {self.admin_key}"}
        url = f"{self.url}/admin/v1{path}"
        return (
            httpx.request(method, url, headers=headers, timeout=120, trust_env=False, **options)
            .raise_for_status()
            .json()
        )

    def new_tenant(self, *, credit: str | None = None, **limits: object) -> tuple[str, Endpoint]:
        """Its id and a key. With `credit` it is prepaid. The limits are set on the tenant and on the key."""
        body = {"name": "benchmark", "billing": "prepaid" if credit else "postpaid", "limits": limits}
        tenant_id = self.admin("POST", "/tenants", json=body)["id"]
        if credit:
            self.admin("POST", f"/tenants/{tenant_id}/credits", json={"amount": credit, "reference": "first"})
        key = self.admin("POST", f"/tenants/{tenant_id}/keys", json={"limits": limits})
        return tenant_id, Endpoint(self.url, key["secret"])

    def children(self, command_part: str) -> list[psutil.Process]:
        found = []
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                if command_part in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def workers(self) -> list[psutil.Process]:
        return self.children("spawn_main")

    def gauge(self, name: str) -> float:
        [value] = re.findall(rf"^{name} (\S+)$", httpx.get(f"{self.url}/metrics", trust_env=False).text, re.M)
        return float(value)


@contextmanager
def saltgate(scratch: Path, *arguments: str | Path) -> Iterator[Saltgate]:
    """Keys, prices and durable billing are always on."""
    log, admin_key = scratch / "saltgate.log", secrets.token_hex()
    command: Command = [SALTGATE, "serve", "--data-dir", scratch, *arguments]
    with _running(command, "/health/ready", log, {"SALTGATE_ADMIN_KEY": admin_key}) as (url, pid):
        print(*re.findall(r"Serving .*", log.read_text()))
        yield Saltgate(url, admin_key, psutil.Process(pid), log)


def reconcile(scratch: Path, database_url: str) -> subprocess.CompletedProcess[str]:
    command: Command = [SALTGATE, "reconcile", "--data-dir", scratch, "--database-url", database_url]
    return subprocess.run(command, cwd=scratch, env=_environment(), capture_output=True, text=True)


@contextmanager
def mock_upstream(scratch: Path) -> Iterator[Endpoint]:
    command: Command = [sys.executable, "-m", "granian", "--host", "127.0.0.1", "--backpressure", "20000"]
    command += ["--backlog", "4096", "--working-dir", Path(__file__).parent, "mock_upstream:app"]
    with _running(command, "/v1/models", scratch / "upstream.log") as (url, _):
        yield Endpoint(url)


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
    with _running(command, "/health/liveliness", scratch / "litellm.log", variables) as (url, _):
        yield Endpoint(url, key)


@contextmanager
def llama_server(source: Path, gguf: Path, threads: int, flash_attention: str) -> Iterator[Endpoint]:
    command: Command = [source / "build/bin/llama-server", "--model", gguf, "--host", "127.0.0.1"]
    command += ["-t", str(threads), "-c", "16384", "-np", "16", "-kvu", "-fa", flash_attention]
    with _running(command, "/health", gguf.with_suffix(f".{flash_attention}.log")) as (url, _):
        yield Endpoint(url)


def convert_to_q8_0(source: Path, model_folder: Path, gguf: Path) -> Path:
    if find_spec("sentencepiece") is None:
        raise SystemExit("llama.cpp's converter needs sentencepiece: pip install sentencepiece")
    converter = source / "convert_hf_to_gguf.py"
    subprocess.run(
        [sys.executable, converter, model_folder, "--outtype", "q8_0", "--outfile", gguf], check=True
    )
    return gguf


def _environment() -> dict[str, str]:
    """Without the operator's own settings, which could point at a real database, collector or proxy."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SALTGATE_", "OTEL_", "DATABASE_")) and not name.upper().endswith("_PROXY")
    }


@contextmanager
def _running(
    command: Command, health_path: str, log: Path, variables: Mapping[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    environment = _environment() | dict(variables or {})
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*command, "--port", str(port)], cwd=log.parent, env=environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not answers(url + health_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield url, process.pid
        finally:
            process.terminate()


def answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200
    return False
