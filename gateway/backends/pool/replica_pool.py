import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import get_args

from msgspec.structs import astuple, replace

from saltgate.billing.pools.schemas import Replica, ReplicaRole
from saltgate.engine.messages import (
    Encode,
    Endpoint,
    Event,
    Generate,
    LeaseRoom,
    ModelInfo,
    Occupancy,
    TierTokens,
    TransferOutcome,
)
from saltgate.engine.text.chat_images import NO_IMAGES, PromptImages
from saltgate.engine.vision.tiles import PromptTile
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.link import Condition, EngineLoad, Receive
from saltgate.gateway.backends.pool.encoding import encoded_by_a_replica
from saltgate.gateway.backends.pool.members import Member, Members
from saltgate.gateway.backends.pool.routed_request import RoutedRequest
from saltgate.gateway.backends.routing.directory import Directory
from saltgate.gateway.config import PoolConfig
from saltgate.gateway.jobs import stop_all
from saltgate.gateway.telemetry import metrics


class ReplicaPool:
    """A model's replicas, as one engine.

    Its room for leases is the sum of theirs. A prompt is kept whole by one of them.
    """

    def __init__(
        self, model: str, config: PoolConfig, info: ModelInfo, key: bytes, directory: Directory
    ) -> None:
        self.info = info
        self._key = key
        self._directory = directory
        self._members = Members(model, config, info.block_size, directory)
        self._epochs: dict[str, int] = {}
        self._replicas: list[Replica] = []
        self._is_closed = False
        self._occupancy: Occupancy | None = None  # until a member changes
        for outcome in get_args(TransferOutcome):  # or their first rise would not show
            metrics.count(metrics.transfers, model, outcome, by=0)
        metrics.count(metrics.replica_retries, model, by=0)

    @property
    def occupancy(self) -> Occupancy:
        """The sum of the replicas' tiers. The room is of those that new prompts are computed on."""
        if self._occupancy is None:
            members = self._members
            used = _summed([one.link.occupancy.used for one in members.connected()])
            keeping = [one.link.occupancy for one in members.ready("prefill") or members.ready("decode")]
            free = [one.room.free for one in keeping if one.takes_writes]
            size, taken = sum(one.room.size for one in keeping), sum(one.room.taken for one in keeping)
            room = LeaseRoom(size, taken, max(free, default=0))
            self._occupancy = Occupancy(used, room, takes_writes=bool(free) or not keeping)
        return self._occupancy

    @property
    def is_ready(self) -> bool:
        return bool(self._members.ready("decode"))

    def loads(self) -> list[EngineLoad]:
        connected = {
            key: one.link.loads()[0]._replace(condition=one.condition)
            for key, one in self._members.by_id.items()
        }
        return [
            connected.get(one.id, EngineLoad("down"))._replace(replica=one.number) for one in self._replicas
        ]

    async def cached_tokens(self, prompt: Sequence[int], salt: bytes, tiles: list[PromptTile]) -> int:
        members = self._members
        source = await members.best_source(
            members.likely_holders(await members.look_up(prompt, salt, tiles)), prompt, salt, tiles
        )
        return source.tokens if source else 0

    def purge(self, epochs: Mapping[str, int]) -> None:
        self._epochs |= epochs
        for member in self._members.by_id.values():
            member.link.purge(epochs)

    def follow(self, replicas: list[Replica]) -> None:
        """Brings the connections into line with the database's list."""
        if self._is_closed:
            return
        self._replicas = replicas
        members, endpoints = self._members.by_id, {one.id: _endpoint(one) for one in replicas}
        for gone in [key for key, member in members.items() if member.endpoint != endpoints.get(key)]:
            members.pop(gone).connection.cancel()
        for replica in replicas:
            if replica.id in members:
                members[replica.id].replica = replica
            elif endpoint := endpoints[replica.id]:
                members[replica.id] = Member(
                    replica, endpoint, self._key, self.info, self._epochs, self._note_change
                )
        self._note_change()
        self.info = _combined([one.link.info for one in self._members.connected()] or [self.info])
        self._publish(replicas)

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._is_closed = True
            await stop_all([one.connection for one in self._members.by_id.values()])
            await self._directory.close()

    async def generate(
        self, request: Generate, control: JobControl, receive: Receive, images: PromptImages = NO_IMAGES
    ) -> Event:
        return await RoutedRequest(self._members, request, control, receive, images).run()

    def encode(self, request: Encode, control: JobControl) -> AsyncIterator[Event]:
        return encoded_by_a_replica(self._members, request, control)

    def _note_change(self) -> None:
        self._occupancy = None
        self._members.note_change()

    def _publish(self, replicas: list[Replica]) -> None:
        members = self._members.by_id
        counts = Counter(
            (one.role, members[one.id].condition if one.id in members else "down") for one in replicas
        )
        with suppress(OSError):  # no room for a new series
            for labels in product(get_args(ReplicaRole), get_args(Condition)):
                metrics.replicas.labels(self._members.model, *labels).set(counts[labels])
        for one in self._members.connected():
            read = one.link.occupancy.offloaded_bytes_read
            metrics.note_offloaded_reads(self._members.model, one.replica.number, read)


def _endpoint(replica: Replica) -> Endpoint | None:
    host, port = replica.status.host, replica.status.port
    return Endpoint(host, port) if host and port else None


def _combined(infos: list[ModelInfo]) -> ModelInfo:
    sizes = _summed([one.tier_sizes for one in infos])
    return replace(min(infos, key=lambda one: one.max_model_len), tier_sizes=sizes)


def _summed(sizes: list[TierTokens]) -> TierTokens:
    return TierTokens(*map(sum, zip((0, 0, 0), *map(astuple, sizes), strict=True)))
