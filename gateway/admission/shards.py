"""The admission store as a whole. Each shard is a store by itself, with all that concerns its tenants."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from saltgate.billing.core.clock import Clock
from saltgate.gateway.admission import first_release
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.linger import Linger
from saltgate.gateway.admission.memory import MemoryStore
from saltgate.gateway.admission.operations import AdmissionStore
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.redis_servers.sharding import shard_of

T = TypeVar("T")


class Shards:
    """A worker's link to each shard. Only a Redis cluster has more than one."""

    def __init__(self, redis_url: str | None, place: str, worker_id: str, clock: Clock) -> None:
        self.worker_id = worker_id
        self._place = place
        self.in_redis = RedisStore.shards(redis_url, place) if redis_url else []
        stores: Sequence[AdmissionStore] = self.in_redis or [MemoryStore()]
        linger = Linger()
        self.links = [
            AdmissionClient(store, worker_id, clock, linger, shard if len(stores) > 1 else None)
            for shard, store in enumerate(stores)
        ]
        self.has_joined = asyncio.Event()  # any of them

    @property
    def closed(self) -> list[int]:
        return [shard for shard, link in enumerate(self.links) if not link.is_open]

    @property
    def is_any_open(self) -> bool:
        return any(link.is_open for link in self.links)

    @property
    def hold_count(self) -> int:
        return sum(len(link.holds) for link in self.links)

    def of(self, tenant_id: str) -> AdmissionClient:
        links = self.links
        return links[0] if len(links) == 1 else links[shard_of(tenant_id, len(links))]

    def divide(self, items: Iterable[T], tenant_of: Callable[[T], str]) -> dict[AdmissionClient, list[T]]:
        divided = defaultdict(list)
        for item in items:
            divided[self.of(tenant_of(item))].append(item)
        return divided

    async def workers_of_first_release(self) -> set[str]:
        """Those that keep this worker from joining for the first time."""
        if not self.in_redis or self.has_joined.is_set():
            return set()
        return await first_release.running_workers(
            self.in_redis[0].primaries, self._place, self.links[0].now_ms()
        )

    async def wait_until_all_joined(self) -> None:
        for link in self.links:
            await link.has_joined.wait()

    async def close(self) -> None:
        for link in self.links:
            await link.store.close()


async def flush_all(links: Iterable[AdmissionClient]) -> bool:
    """Send what is queued for these shards, together, and say whether all of it was applied."""
    return all(await asyncio.gather(*(link.flush() for link in links)))
