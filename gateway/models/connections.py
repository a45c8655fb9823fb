"""A worker's connections to members: opened without holding anything up, and closed once they are idle."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import structlog

from saltgate.billing.core.errors import BillingError
from saltgate.engine.errors import ModelError
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.jobs import running, stop_all
from saltgate.gateway.models.member import Member

_POLL_SECONDS = 0.02
_CONNECT_SECONDS = 2
_RETRY_SECONDS = 30

_log = structlog.get_logger()


class MemberSource(NamedTuple):
    """How to open a member. One with another `key` is another member.

    `open` runs in a thread. A member that `awaits_readiness` is not used before it is connected.
    """

    name: str
    key: Hashable
    open: Callable[[], Backend]
    awaits_readiness: bool = False
    in_use: Callable[[], AbstractContextManager[None]] = nullcontext


class Connection:
    """It has a `member` once that is open, or else a `problem`. `on_change` is told of either."""

    def __init__(self, source: MemberSource, on_change: Callable[[], None]) -> None:
        self.member: Member | None = None
        self.problem: str | None = None
        self.is_unwanted = asyncio.Event()
        self.is_settled = asyncio.Event()
        self._source = source
        self._on_change = on_change
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while not self.is_unwanted.is_set():
            try:
                with self._source.in_use():
                    await self._serve(await asyncio.to_thread(self._source.open))
            except (BillingError, ModelError, OSError) as error:
                _log.error("cannot use a member", member=self._source.name, cause=str(error))
                self._settle(None, str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, backend: Backend) -> None:
        async with running([backend.run]):
            await asyncio.sleep(0)  # for it to start
            if self._source.awaits_readiness:
                await _until(lambda: backend.is_ready, _CONNECT_SECONDS)
            self._settle(member := Member(self._source.name, backend), None)
            await self.is_unwanted.wait()
            await _until(lambda: not member.load, math.inf)

    def _settle(self, member: Member | None, problem: str | None) -> None:
        self.member, self.problem = member, problem
        self._on_change()
        self.is_settled.set()


class Connections:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._wanted: dict[Hashable, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def to(self, source: MemberSource) -> Connection:
        if source.key not in self._wanted:
            self._wanted[source.key] = new = Connection(source, self._on_change)
            self._tasks.add(new.task)
            new.task.add_done_callback(self._tasks.discard)
        return self._wanted[source.key]

    def keep_only(self, connections: Collection[Connection], members: Collection[Member]) -> None:
        """The others are closed, once the requests that have chosen them have ended."""
        for key, one in list(self._wanted.items()):
            if one not in connections and one.member not in members:
                self._wanted.pop(key).is_unwanted.set()

    async def settled(self, patience: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                for one in list(self._wanted.values()):
                    await one.is_settled.wait()

    async def close(self) -> None:
        """Fails the requests that are still running."""
        await stop_all(list(self._tasks))


async def _until(condition: Callable[[], bool], patience: float) -> None:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110  (no request need signal it)
        await asyncio.sleep(_POLL_SECONDS)
