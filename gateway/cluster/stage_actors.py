"""The earlier stages of a replica's pipeline. Each is an actor, which ends with the replica's own."""

import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from saltgate.billing.pools.schemas import ReplicaStatus
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.process.launch import InheritedSocket
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.gateway.cluster import node

_HUNG_SECONDS = 30


class StageActor:
    """The supervisor of a stage that listens on the network."""

    def __init__(self, config: bytes, stage: int, key: bytes) -> None:
        self._listener = node.listen()
        self._status = ReplicaStatus("loading", "", *self._listener.getsockname()[:2])
        own = node.within_its_share(msgspec.json.decode(config, type=EngineConfig))
        listening = InheritedSocket(self._listener.fileno(), key)
        threading.Thread(target=self._run, args=[own, stage, listening], daemon=True).start()

    def report(self) -> bytes:
        return msgspec.json.encode(self._status)

    def _run(self, config: EngineConfig, stage: int, listening: InheritedSocket) -> None:
        while True:
            try:
                with EngineSupervisor(config, Path(), listening, stage=stage):
                    self._status = replace(self._status, phase="ready", detail="")
                    threading.Event().wait()
            except (ModelError, OSError) as error:
                self._status = replace(self._status, phase="failed", detail=str(error))
                time.sleep(node.RETRY_SECONDS)


class StageActors:
    """Starts the stages in the calling actor's placement group, each with the caller's resources."""

    def __init__(self, config: EngineConfig, key: bytes) -> None:
        group = ray.util.get_current_placement_group()
        assigned = ray.get_runtime_context().get_assigned_resources()
        options = {"max_restarts": -1, "num_cpus": assigned.get("CPU", 0), "num_gpus": assigned.get("GPU", 0)}
        actors: Any = ray.remote(StageActor)
        self._handles = [
            actors.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, stage), **options
            ).remote(msgspec.json.encode(config), stage, key)
            for stage in range(config.pipeline_parallel_size - 1)
        ]
        self._have_answered: set[Any] = set()

    def statuses(self) -> list[ReplicaStatus]:
        """One that has run and then stays silent cannot watch its stage, so it is started afresh."""
        return list(map(self._status_of, self._handles))

    def _status_of(self, handle: Any) -> ReplicaStatus:
        try:
            answer = ray.get(handle.report.remote(), timeout=_HUNG_SECONDS)
        except RayError as error:
            if isinstance(error, GetTimeoutError) and handle in self._have_answered:
                ray.kill(handle, no_restart=False)
            self._have_answered.discard(handle)
            if getattr(error, "actor_init_failed", False):
                return ReplicaStatus("failed", f"Ray cannot start it: {str(error).strip().splitlines()[-1]}")
            return ReplicaStatus("loading", "waiting for its node")
        self._have_answered.add(handle)
        return msgspec.json.decode(answer, type=ReplicaStatus)
