"""The engine process. It reads a `Launch` from standard input, and lives until that input closes."""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from saltgate.engine.config import EngineConfig
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.devices import machine
from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame_bytes
from saltgate.engine.distributed.handshake import PeerListener
from saltgate.engine.distributed.lifetime import leave, run_then_leave
from saltgate.engine.distributed.pipeline.earlier_stage import EarlierStage
from saltgate.engine.distributed.pipeline.stages import RemoteStages
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.check import check_fit
from saltgate.engine.llm import load_engine
from saltgate.engine.messages import Encode, Generate
from saltgate.engine.plans import config_for, locate, plan_of
from saltgate.engine.pooling.core import PoolingCore
from saltgate.engine.pooling.loader import load_pooling_engine
from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.process.launch import InheritedSocket, Launch, LoadFailed, Report
from saltgate.engine.process.server import EngineServer, PoolingServer
from saltgate.engine.process.watchdog import Heartbeat
from saltgate.engine.sampling_params import SamplingParams


def main() -> None:
    # A service manager signals all of our processes at once, but streams still need us while they drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    machine.wake_when_orphaned()
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NCCL and gloo print, and other ranks inherit this
    try:
        payload = FrameReader().read(lambda: os.read(sys.stdin.fileno(), READ_SIZE))
    except EOFError:  # the supervisor died before it had chosen a model
        return
    launch = msgspec.json.decode(payload, type=Launch)
    last_jobs: list[Callable[[], None]] = []
    threading.Thread(target=_exit_with_supervisor, args=[last_jobs], daemon=True).start()
    if launch.stage is None:
        _serve_engine(launch, pipe, last_jobs)
    else:
        run_then_leave(partial(_serve_stage, launch, launch.stage, pipe))


def _serve_engine(launch: Launch, pipe: int, last_jobs: list[Callable[[], None]]) -> None:
    addresses = launch.earlier_stages
    remote = RemoteStages(addresses.endpoints, addresses.key) if addresses else None
    try:
        core = _load(launch.config, remote, last_jobs)
    except ModelError as error:
        _report(pipe, LoadFailed(str(error)))
        return
    gc.freeze()  # full collections would otherwise walk all of torch's objects in the middle of a stream
    machine.give_back_freed_memory()
    kind_of_server = PoolingServer if isinstance(core, PoolingCore) else EngineServer
    server = kind_of_server(
        core, Path(launch.socket_path), _listen(launch.listening) if launch.listening else None
    )
    _report(pipe, core.info)
    heartbeat = Heartbeat(pipe)
    if remote:
        remote.while_waiting = heartbeat
    server.serve_forever(heartbeat)


def _serve_stage(launch: Launch, number: int, pipe: int) -> None:
    assert launch.listening
    try:
        check_fit(launch.config, number)
        stage = EarlierStage(launch.config, number, is_remote=True)
    except ModelError as error:
        _report(pipe, LoadFailed(str(error)))
        return
    _report(pipe, stage.info)
    stage.serve_at(_listen(launch.listening), Heartbeat(pipe))


def _listen(inherited: InheritedSocket) -> PeerListener:
    return PeerListener(socket.socket(fileno=inherited.descriptor), inherited.key)


def _load(
    config: EngineConfig, remote: RemoteStages | None, last_jobs: list[Callable[[], None]]
) -> EngineCore | PoolingCore:
    """Loads the model and runs one token, so that a model that cannot run is never called ready."""
    if (checkpoint := locate(config.model, weights=False)).kind != "generation":
        config = config_for(plan_of(checkpoint), config, own=())
        check_fit(config)
        checkpoint = locate(config.model)
        pooling = load_pooling_engine(config, checkpoint, InputTokenizer(checkpoint))
        pooling.add(Encode("warm-up", [[0]]))
        pooling.step()
        return pooling
    core = load_engine(config, leave, remote)
    last_jobs.append(core.tiers.transfers.flush)
    _warm_up(core)
    return core


def _warm_up(core: EngineCore) -> None:
    """Runs one token, which also compiles the kernels."""
    core.add(Generate("warm-up", [0], SamplingParams(max_tokens=1), salt=os.urandom(32)))
    while core.request_count:
        core.step()
    core.grammars.prepare()
    core.scheduler.forget_steps()  # that one was no measure of later ones, and no tenant that may come back


def _exit_with_supervisor(last_jobs: list[Callable[[], None]]) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    try:
        for job in last_jobs:
            job()
    finally:
        os._exit(0)


def _report(pipe: int, report: Report) -> None:
    with os.fdopen(pipe, "wb", closefd=False) as supervisor:
        supervisor.write(frame_bytes(msgspec.json.encode(report)))
