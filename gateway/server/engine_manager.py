"""Runs this host's engines for the models in the database. New weights load beside the old."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Self

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import current_revision
from saltgate.billing.models import repository
from saltgate.billing.models.health import PENDING, forget_pending, note_health
from saltgate.billing.models.schemas import EngineSpec, MemberState, StoredModel
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.jobs import running
from saltgate.gateway.models.engines import EngineState, write_states
from saltgate.gateway.server.stored_engine import StoredEngine

_ROUND_SECONDS = 0.2
_READ_SECONDS = 0.4
_STATEMENT_SECONDS = 30
_RETRY_SECONDS = 60
_ON_RAY = "this server runs its engines on Ray, and only those of its own settings"


@dataclass
class _Slot:
    """A model's engines. `latest` is for its definition, and takes over from `serving` once it has loaded."""

    latest: StoredEngine
    serving: StoredEngine | None = None
    started_at: float = field(default_factory=time.monotonic)
    is_retry: bool = False  # so its failure is no news
    reported: tuple[EngineSpec, MemberState] | None = None

    @property
    def state(self) -> EngineState:
        if self.serving and self.serving.running:
            return EngineState(self.serving.running, self.serving.max_num_seqs)
        return EngineState(problem=self.latest.problem if self.is_settled else None)

    @property
    def is_settled(self) -> bool:
        return self.latest.is_settled and (self.serving is None or self.serving.is_settled)


class EngineManager:
    """Runs for the length of a `with` block, which begins once each engine has loaded or failed to.

    It tells the workers through `config.engines_file`. While the database is down, what runs goes on.
    """

    def __init__(self, config: GatewayConfig, private: Path, caches: CacheFolders) -> None:
        self._config = config
        self._private = private
        self._caches = caches
        self._models: dict[str, StoredModel] = {}
        self._changed: set[str] = set()  # by an operator, since they were last tended
        self._revision = -1
        self._slots: dict[str, _Slot] = {}
        self._engines: list[StoredEngine] = []
        self._numbers = count()
        self._published: dict[str, EngineState] | None = None
        self._is_settled, self._is_stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self._is_settled.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_stopping.set()
        for engine in self._engines:
            engine.stop()
        self._thread.join(1)

    async def _run(self) -> None:
        self._database = Database(self._config.database_url, statement_seconds=_STATEMENT_SECONDS)
        async with running([self._keep_tending, self._keep_in_touch]):
            while not self._is_stopping.is_set():  # noqa: ASYNC110  (another thread sets it)
                await asyncio.sleep(_ROUND_SECONDS / 2)
        await self._database.close()

    async def _keep_in_touch(self) -> None:
        while True:
            with suppress(StoreError):
                await self._read()
                self._tend()
                await self._report()
            await asyncio.sleep(_READ_SECONDS)

    async def _keep_tending(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            self._tend()

    async def _read(self) -> None:
        async with self._database.poll() as tx:
            if (revision := await current_revision(tx, self._config.restore_id)) == self._revision:
                return
            changed = await repository.models_changed_since(tx, self._revision)
        self._revision = revision
        for model in changed:
            before, self._models[model.name] = self._models.get(model.name), model
            if before and before.loaded == model.loaded:
                self._changed.add(model.name)

    def _tend(self) -> None:
        if self._revision < 0 or self._is_stopping.is_set():
            return None
        wanted = self._wanted()
        if self._config.ray_address:
            return self._publish({name: EngineState(problem=_ON_RAY) for name in wanted})
        self._slots = {name: self._slot_for(name, spec) for name, spec in wanted.items()}
        self._changed.clear()
        self._publish({name: slot.state for name, slot in self._slots.items()})
        needed = {one for slot in self._slots.values() for one in (slot.latest, slot.serving)}
        self._engines = [one for one in self._engines if not one.has_ended]
        for engine in set(self._engines) - needed:
            engine.retire()
        return None

    def _wanted(self) -> dict[str, EngineSpec]:
        now = self._database.clock()
        return {
            name: spec
            for name, one in self._models.items()
            if name not in self._config.models and one.definition and not one.definition.is_retired(now)
            if (spec := one.definition.engine_spec)
        }

    def _slot_for(self, name: str, spec: EngineSpec) -> _Slot:
        """The model's engines from now on: with one for `spec`, and with the best that has loaded serving."""
        slot = self._with_an_engine_for(name, spec)
        good = self._models[name].loaded
        if slot.latest.running:
            slot.serving = slot.latest
        elif slot.latest.problem and not slot.serving and good and good != spec:
            slot.serving = self._start(name, good)  # what served before a restart
        return slot

    def _with_an_engine_for(self, name: str, spec: EngineSpec) -> _Slot:
        was_changed = name in self._changed
        if (slot := self._slots.get(name)) is None:
            return _Slot(self._start(name, spec))
        if slot.latest.spec != spec and slot.serving and slot.serving.spec == spec:  # the change was undone
            return _Slot(slot.serving, slot.serving)
        if slot.latest.spec != spec or (slot.latest.problem and was_changed):
            return _Slot(self._start(name, spec), slot.serving)
        # By itself it tries again only when nothing serves, since a load takes memory from what does.
        if slot.state.problem and time.monotonic() - slot.started_at > _RETRY_SECONDS:
            return _Slot(self._start(name, spec), is_retry=True, reported=slot.reported)
        return slot

    def _start(self, name: str, spec: EngineSpec) -> StoredEngine:
        socket_path = self._private / f"stored-{next(self._numbers)}.sock"
        self._engines.append(
            StoredEngine(name, spec, self._config.engine_defaults, socket_path, self._caches)
        )
        return self._engines[-1]

    def _publish(self, states: dict[str, EngineState]) -> None:
        if states != self._published:
            assert self._config.engines_file
            write_states(self._config.engines_file, states)
            self._published = states
        if all(slot.is_settled for slot in self._slots.values()):
            self._is_settled.set()

    async def _report(self) -> None:
        for name, slot in list(self._slots.items()):
            latest = slot.latest
            state: MemberState = "up" if latest.running else "down" if latest.problem else "loading"
            if slot.reported == (latest.spec, state) or (slot.is_retry and state == "loading"):
                continue
            async with self._database.write() as tx:
                if state == "up":
                    await repository.note_loaded(tx, name, latest.spec)
                    await forget_pending(tx, name)
                else:
                    await note_health(tx, name, PENDING, state, latest.problem or latest.spec.source)
            slot.reported = latest.spec, state
