"""The servers under test, each on loopback for the length of a `with` block."""

import os
import re
import secrets
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import shifted_clock
from harness.programs import free_port, running_postgres, running_redis, wait_for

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
        return (
            request(method, f"{self.url}/admin/v1{path}", self.admin_key, **options).raise_for_status().json()
        )

    def listed(self, path: str) -> Iterator[dict[str, Any]]:
        """The rows of every page."""
        cursor = ""
        while cursor is not None:
            page = self.admin("GET", path, params={"limit": 1000, "cursor": cursor})
            yield from page["data"]
            cursor = page["next_cursor"]

    def add_model(self, name: str, **definition: object) -> None:
        """Returns once it is ready. It has a starter price, unless a price has been set for any model."""
        self.admin("POST", "/models", json={"name": name, **definition})
        wait_for(lambda: self.admin("GET", f"/models/{name}")["status"] == "ready", 120)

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
    if "--alert-url" in arguments:
        variables["SALTGATE_ALERT_SECRET"] = f"whsec_{secrets.token_hex()}"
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


@contextmanager
def two_workers(*arguments: str) -> Iterator[Saltgate]:
    """On a PostgreSQL and a Redis of their own. It exits with 1 at the end if the books do not reconcile."""
    with tempfile.TemporaryDirectory() as folder, running_postgres() as postgres, running_redis() as redis:
        scratch, database_url = Path(folder), postgres.new_database()
        stores = "--database-url", database_url, "--redis-url", redis.url
        with saltgate(scratch, *stores, "--workers", "2", *arguments) as gateway:
            yield gateway
        books = reconcile(scratch, database_url)
    print(books.stdout.strip())
    if books.returncode:
        raise SystemExit(books.stderr or 1)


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
                time.sleep(0.05)
            yield url, process.pid
        finally:
            process.terminate()


def request(method: str, url: str, key: str, **options: Any) -> httpx.Response:
    headers = {"authorization": f"Bearer {key}"}
    return httpx.request(method, url, headers=headers, timeout=120, trust_env=False, verify=_TRUST, **options)


def answers(url: str, key: str | None = None) -> bool:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with suppress(httpx.TransportError):
        return httpx.get(url, headers=headers, trust_env=False, verify=_TRUST).status_code == 200
    return False
