"""Keeps a worker's models in line with its settings, the database and this host's engines."""

import asyncio
from collections.abc import Callable, Mapping
from datetime import datetime

from saltgate.billing.core.clock import Clock
from saltgate.billing.models.schemas import MemberState, ModelDefinition
from saltgate.billing.models.upstreams import ENGINE
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.models.connections import Connection, Connections
from saltgate.gateway.models.engines import EngineState, read_states
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.models.sources import MemberSources

_FOLLOW_SECONDS = 0.2
_OPENING_SECONDS = 5
_BURST_SECONDS = 0.01


class LiveModels:
    """`by_name` has retired models too, without members. `watchers` are called after each change."""

    def __init__(
        self, config: GatewayConfig, fixed_engines: Mapping[str, Backend], catalog: Catalog, clock: Clock
    ) -> None:
        self.by_name: dict[str, ServedModel] = {}
        self.aliases: dict[str, str] = {}  # the served name of each
        self.watchers: list[Callable[[], None]] = []
        self._config = config
        self._sources = MemberSources(config, fixed_engines)
        self._catalog = catalog
        self._clock = clock
        self._started_at = clock()
        self._engines: dict[str, EngineState] = {}
        self._connections = Connections(self._update_soon)
        self._due_update: asyncio.TimerHandle | None = None
        self._next_retirement: datetime | None = None
        self.is_open = False

    async def open(self) -> None:
        self.is_open = True
        self._catalog.on_models_changed = self._update
        self._read_engines()
        self._update()
        await self.settled()

    async def settled(self) -> None:
        """Waits a while for the members that are being opened."""
        await self._connections.settled(_OPENING_SECONDS)
        if self._due_update:
            self._update()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            is_due = self._next_retirement and self._next_retirement <= self._clock()
            if self._read_engines() or is_due:
                self._update()

    async def close(self) -> None:
        self.is_open = False
        await self._connections.close()

    def _read_engines(self) -> bool:
        """Returns whether they have changed."""
        before = self._engines
        self._engines = read_states(self._config.engines_file) if self._config.engines_file else {}
        return self._engines != before

    def _update_soon(self) -> None:
        """Members open in bursts, and each update goes through them all."""
        self._due_update = self._due_update or asyncio.get_running_loop().call_later(
            _BURST_SECONDS, self._update
        )

    def _update(self) -> None:
        if self._due_update:
            self._due_update.cancel()
            self._due_update = None
        if not self.is_open:
            return
        now, fixed, wanted = self._clock(), self._config.models, set[Connection]()
        stored = {name: one.definition for name, one in self._catalog.models.items() if one.definition}
        definitions = {**fixed, **{name: one for name, one in stored.items() if name not in fixed}}
        self.by_name = {name: self._served(one, now, wanted) for name, one in definitions.items()}
        self.aliases = {
            alias: one.name
            for one in reversed(definitions.values())
            for alias in one.aliases
            if alias not in definitions
        }
        self._connections.keep_only(wanted, {one for model in self.by_name.values() for one in model.members})
        dates = (one.retires_at for one in definitions.values() if one.retires_at and one.retires_at > now)
        self._next_retirement = min(dates, default=None)
        for watcher in self.watchers:
            watcher()

    def _served(self, model: ModelDefinition, now: datetime, wanted: set[Connection]) -> ServedModel:
        """The model as it can be served now. Adds the connections that it needs to `wanted`."""
        stored, before = self._catalog.models.get(model.name), self.by_name.get(model.name)
        created_at = stored.created_at if stored else self._started_at
        if model.is_retired(now):
            return ServedModel(model, [], {}, created_at)
        api_keys = stored.api_keys if stored and model.name not in self._config.models else {}
        engine = self._engines.get(model.name, EngineState())
        absent = {ENGINE: _state_of(engine.problem)} if model.source else {}
        members, old = [], {one.name: one for one in before.members} if before else {}
        for source, policy in self._sources.of(model, api_keys, engine):
            wanted.add(connection := self._connections.to(source))
            # Until its successor is open, a member goes on.
            if member := connection.member or old.get(source.name):
                member.policy = policy
                members.append(member)
                absent.pop(source.name, None)
            else:
                absent[source.name] = _state_of(connection.problem)
        if not members and any(state == "loading" for name, (state, _) in absent.items() if name != ENGINE):
            members = list(old.values())  # for the moment that it takes to open the new ones
        served = ServedModel(model, members, absent, created_at)
        return before if before and before.is_like(served) else served


def _state_of(problem: str | None) -> tuple[MemberState, str]:
    return ("down", problem) if problem else ("loading", "")
