"""Upstreams on loopback that can be made to fail. Each fault lasts for the length of a `with` block."""

import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import httpx

from benchmarks.servers import Command, answers
from harness.programs import free_port, llama_server_program, wait_for

FIRST_TOKEN_TIMEOUT_SECONDS = 2
"""How long a router waits for a member. A sound one takes half of that for its longest reply."""


class Member:
    """A server that runs within its own `with` block, and keeps its port when it is killed."""

    def __init__(self, name: str, command: Command) -> None:
        port = free_port()
        self.name, self.origin = name, f"http://127.0.0.1:{port}"
        self._command = [*command, "--port", str(port)]

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._kill()

    @property
    def upstream(self) -> dict[str, object]:
        """Its part of a model's definition."""
        url, timeout = f"{self.origin}/v1", 1000 * FIRST_TOKEN_TIMEOUT_SECONDS
        return {"name": self.name, "url": url, "model": "mock", "first_token_timeout_ms": timeout}

    @property
    def flags(self) -> tuple[str, str]:
        """Those that serve it alone, as a fixed model of its own name."""
        return "--upstream", f"{self.name}={self.origin}/v1"

    @contextmanager
    def killed(self) -> Iterator[None]:
        self._kill()
        yield
        self._start()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        yield
        self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def slowed(self) -> Iterator[None]:
        """It runs for a fiftieth of the time."""
        is_over = threading.Event()

        def stutter() -> None:
            while not is_over.wait(0.02):
                with self.frozen():
                    is_over.wait(1)

        (thread := threading.Thread(target=stutter)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _start(self) -> None:
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_for(lambda: self._process.poll() is not None or answers(f"{self.origin}/v1/models"))
        assert self._process.poll() is None, f"this failed: {self._command}"

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()


class MockMember(Member):
    """It still lists its models at once while it is slow or failing, so only requests show those faults."""

    def __init__(self, name: str) -> None:
        super().__init__(name, [sys.executable, "-P", Path(__file__).with_name("mock_member.py")])

    @contextmanager
    def slowed(self) -> Iterator[None]:
        with self._in_condition(delay_seconds=5 * FIRST_TOKEN_TIMEOUT_SECONDS):
            yield

    @contextmanager
    def failing(self) -> Iterator[None]:
        with self._in_condition(status=500):
            yield

    @contextmanager
    def _in_condition(self, **condition: int) -> Iterator[None]:
        with httpx.Client(base_url=self.origin, trust_env=False) as client:
            client.put("/condition", json=condition).raise_for_status()
            yield
            client.put("/condition", json={}).raise_for_status()


def llama_member(name: str, gguf: Path) -> Member:
    program = llama_server_program() or sys.exit("llama-server is not on the path")
    options = ["--host", "127.0.0.1", "--offline", "--no-webui", "--threads", "1"]
    return Member(name, [program, "--model", gguf, *options])
