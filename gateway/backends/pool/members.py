"""A pool's replicas and what they hold, as one worker knows it."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, NamedTuple

from billing.caching.classes import reusable_tokens
from billing.pools.schemas import Role
from engine.cache.tiers import wall_clock_ms
from engine.messages import Generate, Keep, Peer
from gateway.backends.pool.config import PoolConfig
from gateway.backends.pool.directory import Directory
from gateway.backends.pool.marks import LEFT, SOUGHT, marks_of, offsets_before
from gateway.backends.pool.member import Member
from gateway.backends.pool.routing import Held, Router

_BEST_EFFORT_MS = 15 * 60_000
_MOST_PROBED = 3


class Holding(NamedTuple):
    """What a replica would reuse of a prompt."""

    member: Member
    tokens: int


class Members:
    def __init__(self, model: str, config: PoolConfig, block_size: int, directory: Directory) -> None:
        self.model = model
        self.config = config
        self.by_id: dict[str, Member] = {}
        self._block_size = block_size
        self._directory = directory
        self._router = Router()
        self._tasks: set[asyncio.Task[None]] = set()

    def connected(self) -> list[Member]:
        return [one for one in self.by_id.values() if one.link.is_ready]

    def ready(self, role: Role) -> list[Member]:
        return [one for one in self.by_id.values() if one.condition == "ready" and one.replica.role == role]

    def reusable(self, prompt: list[int]) -> int:
        return reusable_tokens(len(prompt), self._block_size)

    def choose(self, role: Role, request: Generate, held: Mapping[int, Held]) -> Member | None:
        ready = self.ready(role)
        if request.retention and request.retention.new:
            ready = [one for one in ready if one.link.occupancy.has_room] or ready
        by_number = {one.replica.number: one for one in ready}
        loads = {number: one.link.requests for number, one in by_number.items()}
        return by_number[self._router.choose(loads, held)] if loads else None

    async def look_up(self, prompt: list[int], salt: bytes, keeps: Iterable[Keep] = ()) -> dict[int, Held]:
        """By the replicas' numbers."""
        ends = {len(prompt) - 1, *(min(keep.stop, len(prompt)) for keep in keeps)}
        offsets = {offset for end in ends for offset in offsets_before(end, self._block_size, SOUGHT)}
        if not (marks := marks_of(prompt, salt, offsets)):
            return {}
        found = zip(marks.items(), await self._directory.holders(list(marks.values())), strict=True)
        held, unseen = {}, sum({1 << one.replica.number for one in self.connected()})
        for (offset, mark), holders in reversed(list(found)):
            while new := holders & unseen:
                held[number := new.bit_length() - 1] = Held(offset, mark)
                unseen ^= 1 << number
        return held

    def note(self, member: Member, tokens: list[int], salt: bytes, keeps: Iterable[Keep] = ()) -> None:
        ends = [(len(tokens) - 1, wall_clock_ms() + _BEST_EFFORT_MS)]
        ends += [(min(keep.stop, len(tokens)), keep.until_ms) for keep in keeps]
        deadlines = {
            offset: until_ms
            for end, until_ms in sorted(ends, key=lambda pair: pair[1])
            for offset in offsets_before(end, self._block_size, LEFT)
        }
        if marks := {mark: deadlines[offset] for offset, mark in marks_of(tokens, salt, deadlines).items()}:
            self.start(self._directory.note(member.replica.number, marks))

    def likely_holders(self, held: Mapping[int, Held], more_than: int = 0) -> list[Member]:
        most = max((one.tokens for one in held.values()), default=0)
        best = {number for number, one in held.items() if one.tokens == most > more_than}
        members = [one for one in self.connected() if one.replica.number in best]
        return sorted(members, key=lambda one: one.link.requests)[:_MOST_PROBED]

    async def best_holding(self, members: Iterable[Member], prompt: list[int], salt: bytes) -> Holding | None:
        """Of equals, the first. One that does not answer in time has nothing."""
        asking = {one: asyncio.create_task(one.link.cached_tokens(prompt, salt)) for one in members}
        if not asking:
            return None
        _, late = await asyncio.wait(asking.values(), timeout=self.config.transfer_deadline_ms / 1000)
        for task in late:
            task.cancel()
        holdings = [Holding(one, task.result()) for one, task in asking.items() if task not in late]
        return max((one for one in holdings if one.tokens), key=lambda one: one.tokens, default=None)

    def peer_of(self, borrower: Member, holding: Holding | None) -> Peer | None:
        if holding is None or holding.member is borrower:
            return None
        return Peer(holding.member.endpoint, holding.tokens, self.config.transfer_deadline_ms)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """The event loop alone would not keep a task alive."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
