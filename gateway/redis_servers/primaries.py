"""Finds the primary that serves a slot now, and holds one connection to each."""

import asyncio
import random
import time
from contextlib import suppress
from typing import NamedTuple

from redis.exceptions import ClusterDownError, MovedError, RedisError, ResponseError

from saltgate.gateway.redis_servers.pipeline import Pipeline
from saltgate.gateway.redis_servers.url import FAILURES, SENTINEL_SECONDS, Address, RedisUrl

_FOLLOW_SECONDS = 1
_RANGES_GOOD_SECONDS = 0.1


class Primaries:
    """Those of a plain URL: one server, whose address is `None`."""

    def __init__(self, url: RedisUrl) -> None:
        self.url = url
        self._pipelines: dict[Address | None, Pipeline] = {}

    @property
    def unconfirmed_seconds(self) -> float:
        """For how long another server may have been the primary, with ours still taking writes."""
        return 0

    async def locate(self, slot: int) -> Address | None:
        return None

    async def follow(self) -> None:
        """Leave a primary that has been replaced and does not know it, where there is a way to tell."""

    async def serving(self, slot: int) -> Pipeline:
        return self.at(await self.locate(slot))

    def at(self, address: Address | None) -> Pipeline:
        if not (pipeline := self._pipelines.get(address)) or pipeline.is_closed:
            pipeline = Pipeline(self.url.connection(address), gathers=self.url.shards > 1)
            self._pipelines[address] = pipeline
        return pipeline

    async def doubt(self, pipeline: Pipeline) -> None:
        """Connect anew next time, because the same name may lead to another server by then."""
        await pipeline.close()

    async def close(self) -> None:
        for pipeline in list(self._pipelines.values()):
            await pipeline.close()


class SentinelView(NamedTuple):
    """What one sentinel says. Unless it `has_quorum`, the others may have failed over without it."""

    epoch: int
    has_quorum: bool
    primary: Address


class SentinelPrimary(Primaries):
    def __init__(self, url: RedisUrl) -> None:
        super().__init__(url)
        self._sentinels: dict[Address, Pipeline] = {}
        self._confirmed_at = time.monotonic()

    @property
    def unconfirmed_seconds(self) -> float:
        return time.monotonic() - self._confirmed_at

    async def locate(self, slot: int) -> Address:
        began, latest = time.monotonic(), max(await self.views())
        for address, pipeline in list(self._pipelines.items()):
            if address != latest.primary:
                await pipeline.close()
        if latest.has_quorum:
            self._confirmed_at = began
        return latest.primary

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            with suppress(*FAILURES):  # the primary serves on without its sentinels
                await self.locate(0)

    async def views(self) -> list[SentinelView]:
        """Those of all sentinels that answer, of which there must be one."""
        answers = await asyncio.gather(*map(self._ask, self.url.seeds))
        if not (views := [one for one in answers if isinstance(one, SentinelView)]):
            raise RedisError(f"no sentinel names a primary for {self.url.service!r} ({answers[0]})")
        return views

    async def count_replicas(self) -> int:
        """Those that could take over, by a sentinel that has just answered."""
        sentinel = next(one for one in self._sentinels.values() if not one.is_closed)
        replicas = await sentinel.call("SENTINEL", "REPLICAS", self.url.service)
        return sum(fields[fields.index(b"flags") + 1] == b"slave" for fields in replicas)

    async def close(self) -> None:
        await super().close()
        for pipeline in list(self._sentinels.values()):
            await pipeline.close()

    async def _ask(self, address: Address) -> SentinelView | str:
        if not (sentinel := self._sentinels.get(address)) or sentinel.is_closed:
            sentinel = Pipeline(self.url.sentinel_connection(address), answer_seconds=SENTINEL_SECONDS)
            self._sentinels[address] = sentinel
        try:
            has_quorum = False
            with suppress(ResponseError):
                has_quorum = bool(await sentinel.call("SENTINEL", "CKQUORUM", self.url.service))
            # The epoch before the address, which is then at least as new.
            fields = await sentinel.call("SENTINEL", "MASTER", self.url.service)
            host, port = await sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.url.service)
        except FAILURES as error:
            return f"{address}: {str(error) or 'it does not answer'}"
        epoch = int(fields[fields.index(b"config-epoch") + 1])
        return SentinelView(epoch, has_quorum, Address(host.decode(), int(port)))


class SlotRange(NamedTuple):
    slots: range
    primary: Address
    replicas: list[Address]


class ClusterPrimaries(Primaries):
    """A primary that is cut off from most others stops taking writes by itself."""

    def __init__(self, url: RedisUrl) -> None:
        super().__init__(url)
        self._ranges: list[SlotRange] = []
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()

    async def locate(self, slot: int) -> Address:
        for one in await self.ranges():
            if slot in one.slots:
                return one.primary
        raise ClusterDownError(f"no node serves slot {slot}")

    def redirected(self, source: Pipeline, moved: MovedError) -> Pipeline:
        hosts = (at.host for at, pipeline in self._pipelines.items() if at and pipeline is source)
        return self.at(Address(moved.host or next(hosts, self.url.seeds[0].host), moved.port))

    async def doubt(self, pipeline: Pipeline) -> None:
        """Other slots need the connection, and a node says so itself when a slot is no longer its own."""

    async def ranges(self) -> list[SlotRange]:
        async with self._reading:
            if time.monotonic() - self._read_at > _RANGES_GOOD_SECONDS:
                self._ranges, self._read_at = await self._read_ranges(), time.monotonic()
        return self._ranges

    async def _read_ranges(self) -> list[SlotRange]:
        """Ask the nodes that have not failed us first, and among those any, so that all share the work."""
        announced = (node for one in self._ranges for node in (one.primary, *one.replicas))
        nodes, failure = list({*self.url.seeds, *announced}), ""
        for node in sorted(nodes, key=lambda node: (self._risk_of(node), random.random())):
            try:
                answer = await self.at(node).call("CLUSTER", "SLOTS")
            except FAILURES as error:
                failure = f"{node}: {str(error) or 'it does not answer'}"
                continue
            ranges = []
            for first, last, *servers in answer:
                primary, *replicas = (
                    Address((one[0] or b"").decode() or node.host, one[1]) for one in servers
                )
                ranges.append(SlotRange(range(first, last + 1), primary, replicas))
            if ranges:
                return ranges
            failure = f"{node}: it knows of none"
        raise RedisError(f"no node tells the cluster's slots ({failure})")

    def _risk_of(self, node: Address) -> int:
        pipeline = self._pipelines.get(node)
        return 1 if pipeline is None else 2 if pipeline.is_closed or not pipeline.has_answered else 0


def primaries_of(url: RedisUrl) -> Primaries:
    return {"server": Primaries, "sentinel": SentinelPrimary, "cluster": ClusterPrimaries}[url.kind](url)
