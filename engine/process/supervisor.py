"""Starts an engine process, and restarts it when it fails."""

import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed.framing import FrameReader, frame_bytes
from saltgate.engine.errors import ModelError
from saltgate.engine.messages import ModelInfo
from saltgate.engine.process.launch import InheritedSocket, Launch, LoadFailed, Report, StageAddresses
from saltgate.engine.process.spawning import Child, spawn
from saltgate.engine.process.watchdog import HungError, Watchdog

_FIRST_RETRY_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 30.0
_FLUSH_SECONDS = 20
_DYING_SECONDS = 2

_log = structlog.get_logger()
_reports: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


class _EngineProcess:
    def __init__(self, launch: Launch, spare: Child | None) -> None:
        self._launch = launch
        self._process = spare or spawn([launch.listening.descriptor] if launch.listening else ())
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._watchdog = Watchdog(self._process.pid, self._output.fileno())

    def load(self) -> ModelInfo:
        """Has the process load its model, and waits for that. Raises `ModelError` or `OSError`."""
        try:
            self._input.write(frame_bytes(msgspec.json.encode(self._launch)))
            report = _reports.decode(FrameReader().read(lambda: self._watchdog.read(None)))
        except (BrokenPipeError, EOFError):
            raise ModelError(f"the engine ended with status {self.end()} while loading the model") from None
        except HungError as error:
            raise ModelError(f"the engine hung while loading the model: {error}") from error
        if isinstance(report, LoadFailed):
            raise ModelError(report.message)
        return report

    def watch(self, step_seconds: float) -> None:
        """Waits until the process ends. Raises `HungError` if it hangs first."""
        while self._watchdog.read(step_seconds):
            pass

    def end(self, patience: float = _DYING_SECONDS) -> int | None:
        """Ends the process. Returns its status, or `None` if it is stuck in a driver, beyond even SIGKILL."""
        try:
            # At the end of its input it writes out the blocks that it has promised to keep, and exits.
            with suppress(OSError, subprocess.TimeoutExpired):
                self._input.close()
                self._process.wait(patience)
        finally:
            self._watchdog.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_FLUSH_SECONDS)
        return self._process.returncode


class EngineSupervisor:
    """Runs an engine process for the length of a `with` block, and replaces it whenever it dies or hangs.

    A `spare` is the first process, spawned ahead. It has inherited no socket, so it cannot be `listening`.
    `earlier_stages` and `stage` are those of a `Launch`.
    """

    def __init__(
        self,
        config: EngineConfig,
        socket_path: Path,
        listening: InheritedSocket | None = None,
        spare: Child | None = None,
        *,
        earlier_stages: StageAddresses | None = None,
        stage: int | None = None,
    ) -> None:
        self._spare = spare
        self._launch = Launch(config, str(socket_path), listening, earlier_stages, stage)
        self._stopping = threading.Event()
        self._lock = threading.Lock()  # so that no process is started after the last one was stopped
        self._process: _EngineProcess | None = None

    def __enter__(self) -> ModelInfo:
        try:
            info = self._start(self._spare)
        except BaseException:
            self.stop()
            raise
        # By the time of a restart, the other models are loaded.
        with self._lock:
            self._launch = replace(self._launch, config=replace(self._launch.config, weight_bytes_to_come=0))
        threading.Thread(target=self._keep_alive, args=[info], daemon=True).start()
        return info

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def move_to(self, earlier_stages: StageAddresses) -> None:
        """Notes that a stage has a new address, at which the engine is to start again. For any thread."""
        with self._lock:
            if earlier_stages == self._launch.earlier_stages:
                return
            self._launch, process = replace(self._launch, earlier_stages=earlier_stages), self._process
        if process:
            process.end()

    def _start(self, spare: Child | None = None) -> ModelInfo:
        with self._lock:
            if self._stopping.is_set():
                raise ModelError("the server is stopping")
            process = self._process = _EngineProcess(self._launch, spare)
        try:
            return process.load()
        except (ModelError, OSError):
            process.end()
            raise

    def _keep_alive(self, first: ModelInfo) -> None:
        info: ModelInfo | None = first
        delay = _FIRST_RETRY_SECONDS
        while self._process:
            if info:
                self._watch(self._process, info)
            if self._stopping.wait(delay):
                return
            try:
                info, delay = self._start(), _FIRST_RETRY_SECONDS
            except (ModelError, OSError) as error:
                _log.error("engine did not restart", model=self._launch.config.model, cause=str(error))
                info, delay = None, min(delay * 2, _LONGEST_RETRY_SECONDS)

    def _watch(self, process: _EngineProcess, info: ModelInfo) -> None:
        model = self._launch.config.model
        try:
            process.watch(info.longest_step_seconds)
        except HungError as error:
            _log.error("engine hung, restarting", model=model, cause=str(error))
            process.end()
        else:
            if not self._stopping.is_set():
                _log.warning("engine died, restarting", model=model, status=process.end())

    def stop(self) -> None:
        """Any thread may call it. A load that is under way then fails."""
        with self._lock:
            self._stopping.set()
        if self._process:
            self._process.end(_FLUSH_SECONDS)
