import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Self

import msgspec
from msgspec import Struct

from saltgate.gateway.telemetry.log_format import LogFormat

_RESTART_SECONDS = 3
_RAY_DEFAULTS = {"RAY_USAGE_STATS_ENABLED": "0"}


class ReconcilerConfig(Struct, frozen=True):
    ray_address: str
    database_url: str
    installation_id: str
    drain_seconds: int
    log_format: LogFormat


class ReconcilerProcess:
    """Runs `reconciler.py` for the length of a `with` block, again whenever it ends.

    It `has_failed` once it has ended in a way that another try is unlikely to mend.
    """

    def __init__(self, config: ReconcilerConfig) -> None:
        self.has_failed = False
        self._config = config
        self._stopping = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_alive, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        if self._process:
            self._process.kill()
            self._process.wait()

    def _keep_alive(self) -> None:
        command = [sys.executable, "-P", "-m", "saltgate.gateway.cluster.reconciler"]
        while not self._stopping.is_set():
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=_RAY_DEFAULTS | os.environ, start_new_session=True
            )
            self._process = process
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(msgspec.json.encode(self._config) + b"\n")
                process.stdin.flush()
                process.wait()
            self.has_failed |= process.wait() != os.EX_TEMPFAIL
            self._stopping.wait(_RESTART_SECONDS)
