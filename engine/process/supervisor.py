import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from engine.config import EngineConfig
from engine.errors import ModelError
from engine.messages import ModelInfo
from engine.process.launch import Launch, Listening, LoadFailed, Report

_FIRST_RETRY_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 30.0
_FLUSH_SECONDS = 20

_log = structlog.get_logger()
_reports: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


class EngineSupervisor:
    """Runs an engine process for the length of a `with` block, and starts it again whenever it dies."""

    def __init__(self, config: EngineConfig, socket_path: Path, listening: Listening | None = None) -> None:
        self._launch = Launch(config, str(socket_path), listening)
        self._stopping = threading.Event()
        self._lock = threading.Lock()  # so that no process is started after the last one was stopped
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> ModelInfo:
        try:
            info = self._start()
        except BaseException:
            self._stop()
            raise
        # By the time of a restart, the other models are loaded.
        self._launch = replace(self._launch, config=replace(self._launch.config, weight_bytes_to_come=0))
        threading.Thread(target=self._keep_alive, daemon=True).start()
        return info

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _start(self) -> ModelInfo:
        with self._lock:
            if self._stopping.is_set():
                raise ModelError("the server is stopping")
            # -P keeps a folder called "engine" in the working directory from being taken for ours.
            # A session of its own keeps Ctrl-C away from it, so that streams can drain.
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
                pass_fds=[self._launch.listening.descriptor] if self._launch.listening else (),
            )
        assert process.stdin
        assert process.stdout
        process.stdin.write(msgspec.json.encode(self._launch) + b"\n")
        process.stdin.flush()
        with process.stdout:
            line = process.stdout.readline()
        if not line:
            raise ModelError(f"the engine ended with status {process.wait()} while loading the model")
        report = _reports.decode(line)
        if isinstance(report, LoadFailed):
            raise ModelError(report.message)
        return report

    def _keep_alive(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while self._process:
            status = self._process.wait()
            if self._stopping.wait(delay):
                return
            _log.warning("engine died, restarting", model=self._launch.config.model, status=status)
            try:
                self._start()
                delay = _FIRST_RETRY_SECONDS
            except (ModelError, OSError) as error:
                _log.error("engine did not restart", cause=str(error))
                delay = min(delay * 2, _LONGEST_RETRY_SECONDS)

    def _stop(self) -> None:
        with self._lock:
            self._stopping.set()
        if (process := self._process) and process.stdin:
            try:
                # At the end of its input it writes out the blocks that it has promised to keep, and exits.
                with suppress(OSError, subprocess.TimeoutExpired):
                    process.stdin.close()
                    process.wait(_FLUSH_SECONDS)
            finally:
                process.kill()
                process.wait()
