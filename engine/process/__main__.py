"""The engine process. It reads a `Launch` from standard input, and lives until that input closes."""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from engine import machine
from engine.core import EngineCore
from engine.distributed.door import Door
from engine.errors import ModelError
from engine.loader import load_engine
from engine.messages import Generate
from engine.process.launch import Launch, LoadFailed, Report
from engine.process.server import EngineServer
from engine.sampling.params import SamplingParams
from engine.scheduler.step_times import StepTimes


def main() -> None:
    # A service manager signals all of our processes at once, but streams still need us while they drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NCCL and gloo print, and other ranks inherit this
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    last_jobs: list[Callable[[], None]] = []
    threading.Thread(target=_exit_with_supervisor, args=[last_jobs], daemon=True).start()
    try:
        core = load_engine(launch.config, on_rank_lost=lambda: os._exit(1))
    except ModelError as error:
        _report(pipe, LoadFailed(str(error)))
        return
    last_jobs.append(core.tiers.transfers.flush)
    _warm_up(core)
    gc.freeze()  # full collections would otherwise walk all of torch's objects in the middle of a stream
    machine.give_back_freed_memory()
    listening = launch.listening
    door = Door(socket.socket(fileno=listening.descriptor), listening.key) if listening else None
    server = EngineServer(core, Path(launch.socket_path), door)
    _report(pipe, core.info)
    server.serve_forever()


def _warm_up(core: EngineCore) -> None:
    """Run one token, so that kernels are compiled and a model that cannot run is never called ready."""
    core.add(Generate("warm-up", [0], SamplingParams(max_tokens=1), salt=os.urandom(32)))
    while core.request_count:
        core.step()
    core.guides.prepare()
    core.scheduler.pace.times = StepTimes()  # that step was no measure of later ones


def _exit_with_supervisor(last_jobs: list[Callable[[], None]]) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    try:
        for job in last_jobs:
            job()
    finally:
        os._exit(0)


def _report(pipe: int, report: Report) -> None:
    with os.fdopen(pipe, "wb") as supervisor:
        supervisor.write(msgspec.json.encode(report) + b"\n")


if __name__ == "__main__":
    main()
