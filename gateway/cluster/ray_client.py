"""The replicas' actors, through Ray's API."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from saltgate.billing.pools.schemas import ReplicaStatus
from saltgate.engine.config import EngineConfig
from saltgate.gateway.cluster.actor import Assignment, ReplicaActor, ReplicaReport
from saltgate.gateway.cluster.settings import PIPELINE_SUFFIX

_ANSWER_SECONDS = 0.5
_SILENT_SECONDS = 3
_HUNG_SECONDS = 30
_STOP_SECONDS = 25


class RayClient:
    """Starts, asks and stops actors. They are detached, so any gateway finds them by name."""

    def __init__(self, address: str, installation_id: str) -> None:
        ray.init(
            address, namespace=f"saltgate-{installation_id}", logging_level=logging.ERROR, log_to_driver=False
        )
        self._class = ray.remote(ReplicaActor)
        self._handles: dict[str, Any] = {}
        self._questions: dict[str, tuple[Any, float]] = {}
        self._have_answered: set[str] = set()

    def names(self) -> set[str]:
        names = set(ray.util.list_named_actors())
        for gone in self._handles.keys() - names - self._questions.keys():
            del self._handles[gone]
        return names

    def demand(self, config: EngineConfig) -> dict[str, float] | None:
        """What each of a replica's stages asks of Ray, or `None` while there is no node to size it by."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        threads = config.threads and max(1, config.threads // config.pipeline_parallel_size)
        if config.device == "cuda" or (config.device == "auto" and any("GPU" in node for node in nodes)):
            size = config.tensor_parallel_size
            return {"num_gpus": size if size > 1 else config.memory_share, "num_cpus": threads or 0}
        if threads:
            return {"num_cpus": threads}
        cpus = [node["CPU"] for node in nodes if "CPU" in node]
        return {"num_cpus": min(cpus) * config.memory_share} if cpus else None

    def start(self, name: str, assignment: Assignment, demand: dict[str, float]) -> None:
        options = {"lifetime": "detached", "max_restarts": -1, "scheduling_strategy": "SPREAD", **demand}
        if (stages := assignment.settings.engine.pipeline_parallel_size) > 1:
            group = _placement_group(name, demand, stages)
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, stages - 1)
        actors = self._class.options(name=name, get_if_exists=True, **options)
        self._handles[name] = actors.remote(msgspec.json.encode(assignment))

    def reports(self, names: Iterable[str]) -> dict[str, ReplicaReport | None]:
        """Asks each actor how it is.

        One that is not running has `None`, and one that may yet answer is left out. One that has run and then
        stays silent cannot watch its engine, so it is ended, to be started afresh.
        """
        self._questions = {name: question for name in names if (question := self._question(name))}
        pending = [answer for answer, _ in self._questions.values()]
        answered = ray.wait(pending, num_returns=len(pending), timeout=_ANSWER_SECONDS)[0] if pending else []
        reports: dict[str, ReplicaReport | None] = {}
        for name, (answer, asked_at) in list(self._questions.items()):
            if answer in answered:
                del self._questions[name]
                reports[name] = _read(answer)
                self._have_answered.add(name)
            elif (silence := time.monotonic() - asked_at) > _SILENT_SECONDS:
                reports[name] = None
                if silence > _HUNG_SECONDS and name in self._have_answered:
                    self.kill(name)
        return reports

    def stop(self, name: str, *, delete_cache: bool) -> None:
        """Gives its engine the time to write out what it has promised to keep."""
        if handle := self._handle(name):
            ray.wait([handle.stop.remote(delete_cache)], timeout=_STOP_SECONDS)

    def kill(self, name: str) -> None:
        if name.endswith(PIPELINE_SUFFIX):  # first, since only its actor's name leads to it
            with suppress(ValueError):  # there is none
                ray.util.remove_placement_group(ray.util.get_placement_group(name))
        if handle := self._handle(name):
            ray.kill(handle)
            del self._handles[name]
        self._questions.pop(name, None)
        self._have_answered.discard(name)

    def _question(self, name: str) -> tuple[Any, float] | None:
        if name in self._questions:
            return self._questions[name]
        return (handle.report.remote(), time.monotonic()) if (handle := self._handle(name)) else None

    def _handle(self, name: str) -> Any:
        if name not in self._handles:
            with suppress(ValueError):  # there is none
                self._handles[name] = ray.get_actor(name)
        return self._handles.get(name)


def _placement_group(name: str, demand: dict[str, float], stages: int) -> Any:
    """Room for all stages or for none, so that two replicas never each hold a part. It takes few nodes."""
    bundle = {resource[4:-1].upper(): count for resource, count in demand.items() if count}  # num_gpus: GPU
    with suppress(RayError):  # it is there already
        ray.util.placement_group([bundle] * stages, "PACK", name, lifetime="detached")
    return ray.util.get_placement_group(name)


def _read(answer: Any) -> ReplicaReport | None:
    try:
        return msgspec.json.decode(ray.get(answer), type=ReplicaReport)
    except RayError as error:
        if not getattr(error, "actor_init_failed", False):
            return None
        cause = str(error).strip().splitlines()[-1]
        return ReplicaReport(ReplicaStatus("failed", f"Ray cannot start it: {cause}"))
