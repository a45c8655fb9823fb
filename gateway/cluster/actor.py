"""What Ray runs for a replica: the supervisor of an engine that listens on the network."""

import asyncio
import shutil
import socket
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import msgspec
import ray
from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.pools.schemas import ReplicaStatus
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import machine
from saltgate.engine.errors import ModelError
from saltgate.engine.messages import ModelInfo
from saltgate.engine.process.launch import InheritedSocket
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.cluster.settings import ReplicaSettings

_RETRY_SECONDS = 30
_BACKLOG = 1024


class Assignment(Struct, frozen=True):
    replica_id: str
    settings: ReplicaSettings
    key: bytes


class ReplicaReport(Struct, frozen=True):
    status: ReplicaStatus
    info: ModelInfo | None = None


class ReplicaActor:
    """One replica. Its arguments and results are JSON, which a reconciler of any release can read."""

    def __init__(self, assignment: bytes) -> None:
        self._assignment = msgspec.json.decode(assignment, type=Assignment)
        self._host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._listener = socket.create_server((self._host, 0), family=family, backlog=_BACKLOG)
        self._config = _within_its_share(self._assignment.settings.engine)
        self._stack = ExitStack()
        private = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-"))
        self._socket_path = Path(private) / "0"
        self._folder: Path | None = None
        self._link: EngineLink | None = None
        self._failure = ""
        self._stopping = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def report(self) -> bytes:
        status, link = ReplicaStatus("loading", "", self._host, self._listener.getsockname()[1]), self._link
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

    def _run(self) -> None:
        folders = CacheFolders(Path(self._assignment.settings.cache_root))
        while not self._link:
            try:
                info, self._failure = self._load(folders), ""
                connect = partial(asyncio.open_unix_connection, self._socket_path)
                self._link = EngineLink(connect, info)
            except (ModelError, OSError, click.ClickException) as error:
                self._failure = str(error)
                if self._stopping.wait(_RETRY_SECONDS):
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
        return self._stack.enter_context(EngineSupervisor(config, self._socket_path, listening))


def _within_its_share(config: EngineConfig) -> EngineConfig:
    """Limits an engine to the GPUs or cores that Ray gave it, and to as much of the RAM and disk."""
    context = ray.get_runtime_context()
    [node] = [one for one in ray.nodes() if one["NodeID"] == context.get_node_id()]
    if gpus := (assigned := context.get_assigned_resources()).get("GPU"):
        own = min(1.0, gpus)  # ranks have whole ones
        return replace(config, device="cuda", memory_share=own, host_share=gpus / node["Resources"]["GPU"])
    share = assigned["CPU"] / node["Resources"]["CPU"]
    threads = config.threads or max(1, round(machine.usable_cores() * share))
    return replace(config, device="cpu", threads=threads, memory_share=min(share, config.memory_share))
