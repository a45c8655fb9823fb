"""One engine of a model in the database, from its download until no worker uses it."""

import threading
from contextlib import ExitStack
from pathlib import Path

import click
import msgspec
import structlog

from saltgate.billing.core.errors import BillingError
from saltgate.billing.models.schemas import EngineSpec
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.plans import config_for, locate, plan_of
from saltgate.engine.process.downloads import download
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.models.engine_settings import engine_config
from saltgate.gateway.models.engines import RunningEngine
from saltgate.gateway.server.models import new_supervisor

_NOTICE_SECONDS = 1  # in which a worker that has just heard of it takes it into use

_log = structlog.get_logger()
_loading = threading.Lock()  # each sizes its caches from the memory that those before it have left


class StoredEngine:
    """It has a thread of its own. Once it `is_settled` it is `running`, or has a `problem`."""

    def __init__(
        self, name: str, spec: EngineSpec, defaults: EngineConfig, socket_path: Path, caches: CacheFolders
    ) -> None:
        self.spec = spec
        self.running: RunningEngine | None = None
        self.max_num_seqs = 0
        self.problem: str | None = None
        self._name = name
        self._supervisor: EngineSupervisor | None = None
        self._is_unwanted, self._must_stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(defaults, socket_path, caches), daemon=True)
        self._thread.start()

    @property
    def is_settled(self) -> bool:
        return bool(self.running or self.problem)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def retire(self) -> None:
        """Stops it once the requests that it has are done. A load that is under way is given up."""
        if self._supervisor and not (self.running or self._is_unwanted.is_set()):
            threading.Thread(target=self._supervisor.stop, daemon=True).start()
        self._is_unwanted.set()

    def stop(self) -> None:
        self._is_unwanted.set()
        self._must_stop.set()
        if self._supervisor:
            self._supervisor.stop()

    def _run(self, defaults: EngineConfig, socket_path: Path, caches: CacheFolders) -> None:
        with ExitStack() as stack:
            try:
                running = self._load(stack, engine_config(self.spec, defaults), socket_path, caches)
            except (BillingError, ModelError, OSError, click.ClickException) as error:
                if not self._is_unwanted.is_set():
                    _log.error("a model did not load", model=self._name, cause=str(error))
                self.problem = str(error)
                return
            _log.info(
                "a model has loaded", model=self._name, source=self.spec.source, on=running.info.description
            )
            self.running = running
            self._is_unwanted.wait()
            while not self._must_stop.wait(_NOTICE_SECONDS) and running.is_in_use():
                pass

    def _load(
        self, stack: ExitStack, config: EngineConfig, socket_path: Path, caches: CacheFolders
    ) -> RunningEngine:
        _log.info("loading a model", model=self._name, source=self.spec.source)
        config = config_for(plan_of(locate(config.model, weights=False)), config, self.spec.settings)
        download([config])
        # By its spec, so that it finds its own cache again after a restart, whichever engine it followed.
        cache_name = msgspec.json.encode([self._name, self.spec]).decode()
        self._supervisor, folder = new_supervisor(stack, cache_name, config, socket_path, caches)
        self.max_num_seqs = config.max_num_seqs
        with _loading:
            if self._is_unwanted.is_set():
                raise ModelError("it is not wanted any more")
            return RunningEngine(folder, str(socket_path), stack.enter_context(self._supervisor))
