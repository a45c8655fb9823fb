"""A queue in which owners take turns, and the refusals for those who wait too long."""

import asyncio
import heapq
import math
from weakref import WeakValueDictionary

from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness.budget import TimeBudget

_LEAST_RETRY_SECONDS = 2
_PATIENCE_BEHIND_PAID_WORK = 10  # times the patience of an owner whose budget is low


class _OwnerQueue:
    """A semaphore whose waiters go in order of their rank, the lowest first."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []

    async def acquire(self, rank: int) -> None:
        if self._free:
            self._free -= 1
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, granted))
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            if not (granted := heapq.heappop(self._waiting)[1]).cancelled():
                granted.set_result(None)
                return
        self._free += 1


class Turn:
    """One place in a `FairQueue`, held until it is released."""

    def __init__(self, own: _OwnerQueue, places: asyncio.Semaphore) -> None:
        self._own = own
        self._places = places

    def release(self) -> None:
        self._places.release()
        self._own.release()


class FairQueue:
    """Gives out turns at one kind of work.

    An owner's requests wait behind each other and for its budget, and only the first of them for a place.
    So owners take turns, however many requests each has sent.
    """

    def __init__(self, places: int, for_one_owner: int) -> None:
        self._places = asyncio.Semaphore(places)
        self._for_one_owner = for_one_owner
        self._owners: WeakValueDictionary[str, _OwnerQueue] = WeakValueDictionary()

    async def acquire(self, owner: str, rank: int, budget: TimeBudget | None, patience: float | None) -> Turn:
        """Wait for a turn. Of one owner's waiters the lowest `rank` goes first, and no two may be equal.

        Raises `ApiError` after `patience` seconds if the owner's budget is low, or else after ten times that.
        """
        own = self._owners.get(owner) or self._owners.setdefault(owner, _OwnerQueue(self._for_one_owner))
        if patience is None:
            return await self._wait(own, owner, rank, budget)
        loop = asyncio.get_running_loop()

        def end_if_overspent() -> None:
            if budget and budget.is_low(owner):
                deadline.reschedule(loop.time())

        check = loop.call_later(patience, end_if_overspent)
        try:
            async with asyncio.timeout(_PATIENCE_BEHIND_PAID_WORK * patience) as deadline:
                return await self._wait(own, owner, rank, budget)
        except TimeoutError:
            raise (
                _over_share(budget.delay(owner)) if budget and budget.is_low(owner) else overloaded()
            ) from None
        finally:
            check.cancel()

    async def _wait(self, own: _OwnerQueue, owner: str, rank: int, budget: TimeBudget | None) -> Turn:
        await own.acquire(rank)
        try:
            if budget:
                await budget.wait(owner)
            await self._places.acquire()
        except BaseException:
            own.release()
            raise
        return Turn(own, self._places)


def overloaded() -> ApiError:
    return ApiError(503, "overloaded", "The server has all the requests that it can take; try again shortly.")


def _over_share(seconds: float) -> ApiError:
    message = (
        "Your earlier requests are using up your share of the server's time. Send fewer or smaller ones "
        "of those that are free or get refused, such as token counts and reports."
    )
    retry = {"retry-after": str(max(_LEAST_RETRY_SECONDS, math.ceil(seconds)))}
    return ApiError(429, "share_exceeded", message, headers=retry)
