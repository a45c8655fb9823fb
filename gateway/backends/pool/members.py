"""A pool's replicas and what they hold, as one worker knows it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from saltgate.billing.caching.classes import reusable_tokens
from saltgate.billing.pools.schemas import Replica, ReplicaRole
from saltgate.engine.distributed import handshake
from saltgate.engine.messages import Endpoint, ModelInfo, Peer, RetainedRange
from saltgate.engine.vision.tiles import PromptTile
from saltgate.gateway.backends.link import Condition, EngineLink, Streams
from saltgate.gateway.backends.routing.directory import Directory
from saltgate.gateway.backends.routing.index import PrefixIndex
from saltgate.gateway.backends.routing.router import CachedPrefix, Router
from saltgate.gateway.config import PoolConfig
from saltgate.gateway.jobs import start_all

_CONNECT_SECONDS = 2
_MOST_PROBED = 3


class Member:
    """A replica as one worker sees it."""

    def __init__(
        self,
        replica: Replica,
        endpoint: Endpoint,
        key: bytes,
        info: ModelInfo,
        epochs: Mapping[str, int],
        on_change: Callable[[], object],
    ) -> None:
        self.replica = replica
        self.endpoint = endpoint
        self.link = EngineLink(partial(_connect, endpoint, key), info, on_change)
        self.link.purge(epochs)
        [self.connection] = start_all([self.link.run])

    @property
    def condition(self) -> Condition:
        if not self.link.is_ready:
            return "down"
        return "ready" if self.replica.takes_requests else "draining"


async def _connect(endpoint: Endpoint, key: bytes) -> Streams:
    """Connects on a thread of its own, so that a machine which is gone cannot hold up tokenizing."""
    thread = ThreadPoolExecutor(1)
    calling = thread.submit(handshake.call, endpoint, key, time.monotonic() + _CONNECT_SECONDS)
    thread.shutdown(wait=False)
    return await asyncio.open_connection(sock=await asyncio.wrap_future(calling))


class PrefixSource(NamedTuple):
    """A replica, and how many tokens of a prompt it would reuse."""

    member: Member
    tokens: int


class Members:
    def __init__(self, model: str, config: PoolConfig, block_size: int, directory: Directory) -> None:
        self.model = model
        self.config = config
        self.by_id: dict[str, Member] = {}
        self._block_size = block_size
        self._index = PrefixIndex(directory, block_size)
        self._router = Router()
        self._ready: dict[ReplicaRole, list[Member]] = {}

    @property
    def has_choice(self) -> bool:
        """A pool of one reads no directory. It writes it once a request, for replicas that join later."""
        return len(self.by_id) > 1

    def note_change(self) -> None:
        """Is to be called when a member comes or goes, or its condition changes."""
        self._ready = {}

    def connected(self) -> list[Member]:
        return [one for one in self.by_id.values() if one.link.is_ready]

    def ready(self, role: ReplicaRole) -> list[Member]:
        if role not in self._ready:
            own = (one for one in self.by_id.values() if one.replica.role == role)
            self._ready[role] = [one for one in own if one.condition == "ready"]
        return self._ready[role]

    def reusable(self, prompt: Sequence[int]) -> int:
        return reusable_tokens(len(prompt), self._block_size)

    def choose(self, among: list[Member], cached: Mapping[int, CachedPrefix]) -> Member:
        if len(among) == 1:
            return among[0]
        by_number = {one.replica.number: one for one in among}
        loads = {number: one.link.requests for number, one in by_number.items()}
        return by_number[self._router.choose(loads, cached)]

    async def look_up(
        self, prompt: Sequence[int], salt: bytes, tiles: list[PromptTile], keeps: Iterable[RetainedRange] = ()
    ) -> dict[int, CachedPrefix]:
        """The longest prefix of `prompt` that each replica is known to have, by the replica's number."""
        numbers = [one.replica.number for one in self.connected()]
        return await self._index.look_up(numbers, prompt, salt, keeps, tiles)

    def note(
        self,
        member: Member,
        tokens: Sequence[int],
        salt: bytes,
        tiles: list[PromptTile],
        keeps: Iterable[RetainedRange] = (),
    ) -> None:
        self._index.note(member.replica.number, tokens, salt, keeps, tiles)

    def flush_notes(self, salt: bytes) -> None:
        self._index.flush(salt)

    def likely_holders(self, cached: Mapping[int, CachedPrefix], more_than: int = 0) -> list[Member]:
        most = max((one.tokens for one in cached.values()), default=0)
        best = {number for number, one in cached.items() if one.tokens == most > more_than}
        members = [one for one in self.connected() if one.replica.number in best]
        return sorted(members, key=lambda one: one.link.requests)[:_MOST_PROBED]

    async def best_source(
        self,
        members: Iterable[Member],
        prompt: Sequence[int],
        salt: bytes,
        tiles: list[PromptTile],
        renewed: Sequence[RetainedRange] = (),
    ) -> PrefixSource | None:
        """Asks which of `members` has most of the prompt. Ties go to the first, and a late answer is 0.

        Each also renews what it keeps of `renewed`.
        """
        asking = {
            one: asyncio.create_task(one.link.cached_tokens(prompt, salt, tiles, renewed)) for one in members
        }
        if not asking:
            return None
        _, late = await asyncio.wait(asking.values(), timeout=self.config.transfer_deadline_ms / 1000)
        for task in late:
            task.cancel()
        sources = [PrefixSource(one, task.result()) for one, task in asking.items() if task not in late]
        return max((one for one in sources if one.tokens), key=lambda one: one.tokens, default=None)

    def peer_of(self, member: Member, source: PrefixSource | None) -> Peer | None:
        if source is None or source.member is member:
            return None
        return Peer(source.member.endpoint, source.tokens, self.config.transfer_deadline_ms)
