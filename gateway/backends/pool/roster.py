import asyncio
from collections.abc import Mapping
from contextlib import suppress

from billing.errors import StoreError
from billing.pools.repository import all_replicas
from billing.pools.schemas import Replica
from billing.store.database import Database
from gateway.backends.interface import Backend
from gateway.backends.pool.backend import PoolBackend

_FOLLOW_SECONDS = 0.4


class Roster:
    """Tells a worker's pools who their replicas are. While the database is down, the last list stands."""

    def __init__(self, database: Database, backends: Mapping[str, Backend]) -> None:
        self._database = database
        self._pools = {name: one for name, one in backends.items() if isinstance(one, PoolBackend)}
        self._replicas: list[Replica] = []
        self._reading = asyncio.Lock()  # so that an older list never follows a newer one

    async def refresh(self) -> None:
        if not self._pools:
            return
        with suppress(StoreError):
            async with self._reading, self._database.read() as tx:
                self._replicas = await all_replicas(tx)
        for name, pool in self._pools.items():
            pool.follow([one for one in self._replicas if one.model == name])

    async def follow(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_FOLLOW_SECONDS)
