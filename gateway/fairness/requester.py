"""Whom the current task works for. Work that nobody pays for is charged to that owner's budget of time.

It is charged by the clock and not by processor time, so the same work costs more on a machine that is busy.
"""

import asyncio
import itertools
import time
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from saltgate.gateway.fairness.budget import TimeBudget
from saltgate.gateway.fairness.queue import Turn
from saltgate.gateway.fairness.queues import WorkKind, WorkQueues

T = TypeVar("T")

_PATIENCE_SECONDS = 30
_UNCHARGED_SECONDS = 0.002  # most requests are exempt sooner, which spares them a charge and its refund
_LONGEST_THROTTLE_SECONDS = 4  # less than probes usually wait
_QUICK_SECONDS = 0.01  # of the processor, for all that one request does `on_the_loop`
_SMALL_BYTES = 16 * 1024
_INLINE_BYTES = 128 * 1024
INLINE_TEXT_BYTES = 256 * 1024

_ranks = itertools.count()


def hold_nothing(size: int) -> None:
    pass


class Requester:
    """Takes turns and is charged for time, on behalf of one request or batch line.

    `owner` is a tenant's id or a network address, and `input_bytes` the size of what it has sent. A requester
    that `is_patient` waits for its turns as long as it must. Any other runs its `checks` after each wait,
    which raise if its key has ended or its owner has no room left. `hold_copies` counts so many bytes that
    were made of the input against the owner's share, or raises.
    """

    def __init__(
        self, queues: WorkQueues, owner: str, budget: TimeBudget | None, *, is_patient: bool = False
    ) -> None:
        self.owner = owner
        self.input_bytes = 0
        self.has_long_work = False  # however small its input is, as an image may be
        self.is_mostly_text = False  # its input has few values for its size, and so is quick to walk
        self.is_patient = is_patient
        self.checks: list[Callable[[], None]] = []
        self.hold_copies: Callable[[int], None] = hold_nothing
        self._arrival = next(_ranks)
        self._queues = queues
        self._budget = budget
        self._loop_seconds = self._turn_seconds = 0.0  # charged so far
        self._uncharged_seconds = 0.0  # on the event loop
        self._quick_seconds_left = _QUICK_SECONDS
        self._turn: Turn | None = None
        self._turn_began = self._step_began = 0.0

    @property
    def is_large(self) -> bool:
        return self.input_bytes > (INLINE_TEXT_BYTES if self.is_mostly_text else _INLINE_BYTES)

    @property
    def may_use_the_loop(self) -> bool:
        """Whether a little work may do without a turn. An owner that is over a budget waits for one."""
        if self.has_long_work or self.is_large or self._queues.for_stalls.delay(self.owner):
            return False
        budget, owner = self._budget, self.owner
        return not (budget and (budget.delay(owner) or self._queues.for_the_loop.delay(owner)))

    def change_owner(self, owner: str, budget: TimeBudget | None) -> None:
        """Give the request to `owner`, together with what it has cost so far."""
        on_loop, in_turns = self._loop_seconds, self._turn_seconds
        self._charge(-on_loop, -in_turns)
        self.owner, self._budget = owner, self._budget and budget  # an exemption stays
        self._charge(on_loop, in_turns)

    def exempt(self) -> None:
        """Refund the request's time and charge no more, because it is paid for or is the operator's."""
        self.change_owner(self.owner, None)

    async def begin_turn(self, kind: WorkKind) -> None:
        """Wait for a turn at this kind of work. The caller must call `end_turn`, even if this raises."""
        self._end_step(uncharged=0)
        patience = None if self.is_patient else _PATIENCE_SECONDS
        # A prompt takes several turns. With the oldest first, few are half done and not yet refunded.
        rank = self._arrival if kind in ("short", "long") else next(_ranks)
        self._turn = await self._queues.by_kind[kind].acquire(self.owner, rank, self._budget, patience)
        self._turn_began = time.monotonic()
        if self._budget and not self.is_patient:
            self.check()

    def check(self) -> None:
        for check in self.checks:
            check()

    def end_turn(self) -> None:
        if turn := self._turn:
            self._turn, self._step_began = None, time.monotonic()
            self._charge(0, self._step_began - self._turn_began)
            turn.release()

    @asynccontextmanager
    async def turn(self, kind: WorkKind) -> AsyncIterator[None]:
        if self._turn:  # the one that it has covers this work too
            yield
            return
        try:
            await self.begin_turn(kind)
            yield
        finally:
            self.end_turn()

    def on_the_loop(self, work: Callable[[], T]) -> T:
        """Run work that should be quick. An owner for whom it keeps being slow loses `may_use_the_loop`."""
        began = time.thread_time()
        try:
            return work()
        finally:
            left = self._quick_seconds_left - (time.thread_time() - began)
            self._quick_seconds_left = max(0, left)
            if left < 0:
                self._queues.for_stalls.charge(self.owner, -left)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run work on the request's input in a thread, in a turn that suits the input's size."""
        async with self.turn("long" if self.has_long_work or self.input_bytes > _SMALL_BYTES else "short"):
            return await asyncio.to_thread(work)

    async def throttle(self) -> None:
        """Delay an unpaid answer while its owner is over budget, or a flood would fill the event loop."""
        self._end_step(uncharged=0)  # or the requests that wait here would not count against the next
        if self._budget and (delay := self._queues.for_the_loop.delay(self.owner)):
            await asyncio.sleep(min(delay, _LONGEST_THROTTLE_SECONDS))

    async def run(self, work: Awaitable[T]) -> T:
        """Await `work` as the `current` requester, and charge for the time that it has the event loop."""
        token = _current.set(self)
        try:
            return await self._timed(work.__await__())
        finally:
            self._charge_the_loop()
            _current.reset(token)

    @types.coroutine
    def _timed(self, steps: Generator[Any, None, T]) -> Generator[Any, None, T]:
        """Do what `await` does, but time each step between two waits until the request is exempt."""
        error: BaseException | None = None
        while self._budget or error:
            self._step_began = time.monotonic()
            try:
                awaited = steps.throw(error) if error else steps.send(None)
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                error = None
                self._end_step(_UNCHARGED_SECONDS)
            try:
                yield awaited
            except BaseException as thrown:  # noqa: BLE001  (it is passed on)
                error = thrown
        return (yield from steps)

    def _end_step(self, uncharged: float) -> None:
        """Count the time since the step began, and charge once there is more than may stay `uncharged`."""
        if self._budget and not self._turn:
            began, self._step_began = self._step_began, time.monotonic()
            self._uncharged_seconds += self._step_began - began
            if self._uncharged_seconds > uncharged:
                self._charge_the_loop()

    def _charge_the_loop(self) -> None:
        self._charge(self._uncharged_seconds, 0)
        self._uncharged_seconds = 0

    def _charge(self, on_loop: float, in_turns: float) -> None:
        if self._budget and (on_loop or in_turns):
            self._loop_seconds += on_loop
            self._turn_seconds += in_turns
            self._budget.charge(self.owner, on_loop + in_turns)
            self._queues.for_the_loop.charge(self.owner, on_loop)


_current: ContextVar[Requester] = ContextVar("requester")


async def in_thread_if_large(work: Callable[..., T], *arguments: object) -> T:
    """Run work whose time grows with the request's input. For most inputs a thread would cost more."""
    if (requester := _current.get(None)) and requester.is_large:
        return await requester.in_thread(lambda: work(*arguments))
    return work(*arguments)


async def in_thread_for_size(size: int, work: Callable[[], T]) -> T:
    """Run work on `size` bytes of an answer, which may be large however small the request was."""
    if size <= _INLINE_BYTES:
        return work()
    async with current().turn("long"):
        return await asyncio.to_thread(work)


def current() -> Requester:
    """The running task's requester. Outside a request or a batch it is one that waits behind nobody."""
    return _current.get(None) or Requester(WorkQueues(), "", None)
