import asyncio
from collections.abc import Mapping
from contextlib import suppress

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.pools.repository import all_replicas
from saltgate.billing.pools.schemas import Replica
from saltgate.gateway.backends.engine_base import EngineBase
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.backends.pool.replica_pool import ReplicaPool

_FOLLOW_SECONDS = 0.4


class ReplicaDiscovery:
    """Tells a worker's pools who their replicas are. While the database is down, the last list stands."""

    def __init__(self, database: Database, engines: Mapping[str, Backend]) -> None:
        self._database = database
        clients = {name: one.client for name, one in engines.items() if isinstance(one, EngineBase)}
        self._pools = {name: one for name, one in clients.items() if isinstance(one, ReplicaPool)}
        self._replicas: list[Replica] = []
        self._reading = asyncio.Lock()  # so that an older list never follows a newer one

    async def refresh(self) -> None:
        if not self._pools:
            return
        with suppress(StoreError):
            async with self._reading, self._database.poll() as tx:
                self._replicas = await all_replicas(tx)
        for name, pool in self._pools.items():
            pool.follow([one for one in self._replicas if one.model == name])

    async def follow(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_FOLLOW_SECONDS)
