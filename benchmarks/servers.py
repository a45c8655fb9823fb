"""The servers under test, each on loopback for the length of a `with` block."""

import os
import re
import secrets
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import shifted_clock
from harness.programs import free_port

SALTGATE = Path(sys.executable).with_name("saltgate")

_START_SECONDS = 1800
_LEFT_OUT = ("SALTGATE_", "OTEL_", "DATABASE_", "PYTHONDONTWRITEBYTECODE")  # an install has its bytecode

Command = list[str | Path]
_TRUST = ssl.create_default_context()  # or httpx would load every certificate again for each poll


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

    def metric(self, pattern: str) -> float:
        """The sum of the series that match, of which there must be one."""
        values = re.findall(
            rf"^{pattern} (\S+)$", httpx.get(f"{self.url}/metrics", trust_env=False, verify=_TRUST).text, re.M
        )
        assert values, f"no metric matches {pattern}"
        return sum(map(float, values))


@contextmanager
def saltgate(
    scratch: Path, *arguments: str | Path, script: Path = SALTGATE, clock_file: Path | None = None
) -> Iterator[Saltgate]:
    """Keys, prices and durable billing are always on. With a `clock_file`, `shifted_clock` sets its time."""
    log, admin_key = scratch / "saltgate.log", secrets.token_hex()
    program: Command = [script]
    variables = {"SALTGATE_ADMIN_KEY": admin_key}
    if clock_file:
        program = [sys.executable, "-m", shifted_clock.__name__]
        variables |= {
            shifted_clock.FILE_VARIABLE: str(clock_file),
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
    command: Command = [*program, "serve", "--data-dir", scratch, *arguments]
    with running(command, "/health/ready", log, variables) as (url, pid):
        print(*re.findall(r"Serving .*", log.read_text()))
        yield Saltgate(url, admin_key, psutil.Process(pid), log)


def reconcile(scratch: Path, database_url: str) -> subprocess.CompletedProcess[str]:
    command: Command = [SALTGATE, "reconcile", "--data-dir", scratch, "--database-url", database_url]
    return subprocess.run(command, cwd=scratch, env=_environment(), capture_output=True, text=True)


@contextmanager
def mock_upstream(scratch: Path) -> Iterator[Endpoint]:
    command: Command = [sys.executable, "-m", "granian", "--host", "127.0.0.1", "--backpressure", "20000"]
    command += ["--backlog", "4096", "--working-dir", Path(__file__).parent, "mock_upstream:app"]
    with running(command, "/v1/models", scratch / "upstream.log") as (url, _):
        yield Endpoint(url)


def _environment() -> dict[str, str]:
    """Without the operator's own settings, which could point at a real database, collector or proxy."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LEFT_OUT) and not name.upper().endswith("_PROXY")
    }


@contextmanager
def running(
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


def answers(url: str, key: str | None = None) -> bool:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with suppress(httpx.TransportError):
        return httpx.get(url, headers=headers, trust_env=False, verify=_TRUST).status_code == 200
    return False
