"""What Ray runs for a replica: the supervisor of an engine that listens on the network."""

import asyncio
import os
import shutil
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.pools.schemas import ReplicaStatus
from saltgate.engine.errors import ModelError
from saltgate.engine.messages import Endpoint, ModelInfo
from saltgate.engine.process.launch import InheritedSocket, StageAddresses
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.cluster import node
from saltgate.gateway.cluster.settings import ReplicaSettings
from saltgate.gateway.cluster.stage_actors import StageActors

_POLL_SECONDS = 0.5


class Assignment(Struct, frozen=True):
    replica_id: str
    settings: ReplicaSettings
    key: bytes


class ReplicaReport(Struct, frozen=True):
    status: ReplicaStatus
    info: ModelInfo | None = None


class ReplicaActor:
    """One replica. Its arguments and results are JSON, which a reconciler of any release can read.

    Of a pipeline, its engine is the last stage.
    """

    def __init__(self, assignment: bytes) -> None:
        self._assignment = msgspec.json.decode(assignment, type=Assignment)
        self._listener = node.listen()
        self._config = node.within_its_share(self._assignment.settings.engine)
        self._stack = ExitStack()
        private = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-"))
        self._socket_path = Path(private) / "0"
        self._folder: Path | None = None
        self._link: EngineLink | None = None
        self._failure = ""
        self._stopping = threading.Event()
        self._supervisor: EngineSupervisor | None = None
        self._addresses: StageAddresses | None = None
        self._stages_are_ready = threading.Event()
        if self._config.pipeline_parallel_size == 1:
            self._stages_are_ready.set()
        else:
            key = os.urandom(32)  # so that only this replica's processes can call its stages
            stages = StageActors(self._assignment.settings.engine, key)
            threading.Thread(target=self._follow, args=[stages, key], daemon=True).start()
        threading.Thread(target=self._run, daemon=True).start()

    def report(self) -> bytes:
        status, link = ReplicaStatus("loading", "", *self._listener.getsockname()[:2]), self._link
        if link and link.is_ready:
            status = replace(status, phase="ready", detail=link.info.description, requests=link.requests)
        elif link:
            status = replace(status, detail="its engine is starting again, or does not answer")
        elif self._failure:
            status = replace(status, phase="failed", detail=self._failure)
        return msgspec.json.encode(ReplicaReport(status, link.info if link else None))

    def stop(self, delete_cache: bool) -> None:
        self._stopping.set()
        self._stack.close()
        if delete_cache and self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _follow(self, stages: StageActors, key: bytes) -> None:
        """Keeps the engine told of where its stages are. One whose node has died comes back on another."""
        while not self._stopping.wait(_POLL_SECONDS):
            statuses = stages.statuses()
            ready = [
                Endpoint(one.host, one.port)
                for one in statuses
                if one.phase == "ready" and one.host and one.port
            ]
            if len(ready) == len(statuses):
                self._addresses = StageAddresses(ready, key)
                if self._supervisor:
                    self._supervisor.move_to(self._addresses)
            if not self._stages_are_ready.is_set():
                failures = (
                    f"stage {at}: {one.detail}" for at, one in enumerate(statuses) if one.phase == "failed"
                )
                self._failure = next(failures, "")
            if self._addresses:
                self._stages_are_ready.set()

    def _run(self) -> None:
        self._stages_are_ready.wait()
        folders = CacheFolders(Path(self._assignment.settings.cache_root))
        while not self._link:
            try:
                info, self._failure = self._load(folders), ""
                connect = partial(asyncio.open_unix_connection, self._socket_path)
                self._link = EngineLink(connect, info)
            except (ModelError, OSError, click.ClickException) as error:
                self._failure = str(error)
                if self._stopping.wait(node.RETRY_SECONDS):
                    return
        # A replica has no database, so it knows of no purges.
        threading.Thread(target=folders.keep_sweeping_others, args=[dict], daemon=True).start()
        asyncio.run(self._link.run())

    def _load(self, folders: CacheFolders) -> ModelInfo:
        config = self._config
        if config.tiers.disk_tokens != 0:
            self._folder = self._folder or folders.claim(self._stack, self._assignment.replica_id)
            config = replace(config, tiers=replace(config.tiers, folder=str(self._folder)))
        listening = InheritedSocket(self._listener.fileno(), self._assignment.key)
        supervisor = EngineSupervisor(config, self._socket_path, listening, earlier_stages=self._addresses)
        self._supervisor = supervisor
        return self._stack.enter_context(supervisor)
