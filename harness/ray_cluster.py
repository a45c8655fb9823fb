"""A throw-away Ray cluster on loopback. Run it in a namespace of its own: see `harness.network`."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.programs import free_port, wait_for

RAY_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to 127.0.0.1
}
"""Also for whatever connects to the cluster."""

_TUNING = {
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # or the server for a ray:// client often crashes as it starts
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",  # or a worker starts for each CPU, used or not
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}
# The `ray` command. Kept to 127.0.0.1 it refuses a second node, and otherwise it picks another address.
_RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""
_STORE_BYTES = 80 << 20  # the least that Ray takes; replicas store nothing there


class RayNode:
    def __init__(self, folder: Path, cpus: int, options: list[str], python: str) -> None:
        command = [python, "-P", "-c", _RAY, "start", "--block", *options]
        command += [
            "--node-ip-address=127.0.0.1",
            f"--num-cpus={cpus}",
            "--num-gpus=0",
            "--disable-usage-stats",
        ]
        command += [f"--object-store-memory={_STORE_BYTES}", "--min-worker-port=0", "--max-worker-port=0"]
        command += ["--dashboard-agent-listen-port=0", "--include-log-monitor=false"]
        cache = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
        own = {"HOME": str(folder), "HF_HOME": str(cache), "PYTHONUNBUFFERED": "1"}
        log = folder / f"node-{len(list(folder.glob('node-*')))}.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, env=os.environ | RAY_ENVIRONMENT | _TUNING | own, stdout=output, stderr=output
            )
        try:
            wait_for(lambda: "--block" in log.read_text() or self._process.poll() is not None, seconds=120)
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self.kill()
            raise

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                own = psutil.Process(self._process.pid)
                return [own, *own.children(recursive=True)]
        return []

    def kill(self) -> None:
        """As if it had lost power."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()


class RayCluster:
    """Its replicas run whichever Saltgate is installed for `python`."""

    def __init__(self, folder: Path, python: str = sys.executable) -> None:
        self.nodes: list[RayNode] = []
        self._folder = folder
        self._python = python
        self._port, self._client_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.client_address = f"ray://127.0.0.1:{self._client_port}"
        # Without this file the head asks the clouds' metadata addresses, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def start_head(self, cpus: int) -> RayNode:
        ports = [f"--port={self._port}", f"--ray-client-server-port={self._client_port}"]
        unneeded = ["--include-dashboard=false", "--no-monitor"]
        return self._start(cpus, ["--head", *unneeded, f"--temp-dir={self._folder}", *ports])

    def add_node(self, cpus: int) -> RayNode:
        return self._start(cpus, [f"--address={self.address}"])

    def kill(self) -> None:
        while self.nodes:
            self.nodes.pop().kill()

    def _start(self, cpus: int, options: list[str]) -> RayNode:
        self.nodes.append(node := RayNode(self._folder, cpus, options, self._python))
        return node


@contextmanager
def running_ray(head_cpus: int, *other_nodes_cpus: int, python: str = sys.executable) -> Iterator[RayCluster]:
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        cluster = RayCluster(Path(folder), python)
        try:
            cluster.start_head(head_cpus)
            for cpus in other_nodes_cpus:
                cluster.add_node(cpus)
            yield cluster
        finally:
            cluster.kill()
