"""Budgets of time for the work that nobody pays for."""

import asyncio
import time

_LEAST_PRUNED = 1024


class TimeBudget:
    """A token bucket of seconds of work for each owner, which gains `rate` seconds in each second.

    A bucket is kept as the time when it will be full again.
    """

    def __init__(self, *, rate: float, burst_seconds: float) -> None:
        self._rate = rate
        self._burst_seconds = burst_seconds
        self._full_at: dict[str, float] = {}
        self._prune_above = _LEAST_PRUNED

    def charge(self, owner: str, seconds: float) -> None:
        """Take `seconds` from the owner's bucket. A negative time is a refund."""
        now = time.monotonic()
        full_at = self._full_at.get(owner, now)
        self._full_at[owner] = (full_at if full_at > now else now) + seconds / self._rate
        if len(self._full_at) > self._prune_above:
            self._full_at = {one: at for one, at in self._full_at.items() if at > now}
            self._prune_above = max(_LEAST_PRUNED, 2 * len(self._full_at))

    def is_low(self, owner: str) -> bool:
        """Whether the owner has used more than half of its burst."""
        return self._full_at.get(owner, 0.0) - time.monotonic() > self._burst_seconds / self._rate / 2

    async def wait(self, owner: str) -> None:
        while seconds := self.delay(owner):  # noqa: ASYNC110  (the owner may be charged more meanwhile)
            await asyncio.sleep(seconds)

    def delay(self, owner: str) -> float:
        """Seconds until the owner may cause more work."""
        return max(0.0, self._full_at.get(owner, 0.0) - self._burst_seconds / self._rate - time.monotonic())
