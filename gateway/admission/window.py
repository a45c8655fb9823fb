from dataclasses import dataclass

from saltgate.gateway.admission.operations import WINDOW_MS, AddToRate, Reading


@dataclass(slots=True)
class _Second:
    latest_ms: int
    count: int


class SlidingWindow:
    """A count over the last minute, kept by the second. It is the twin of `lua/rates.lua`.

    A second is forgotten a minute after its latest addition, so no 60 seconds ever hold more than the limit.
    What is added beyond the limit is owed. It takes the place of each second that is forgotten, until it
    has all been counted for a minute of its own.
    """

    def __init__(self) -> None:
        self._seconds: list[_Second] = []  # oldest first
        self._total = self._owed = 0

    def add(self, count: int, at_ms: int, now_ms: int, limit: int | None = None) -> None:
        self._forget(now_ms)
        if limit:
            self._owed += count
            count = max(min(self._owed, limit - self._total), 0)
            self._owed -= count
        if count:
            self._insert(count, at_ms)

    def read(self, limit: int, reserved: int, needed: int, now_ms: int) -> Reading:
        self._forget(now_ms)
        counted = self._total + self._owed
        excess, reset_ms = reserved + counted + needed - limit, self._wait_to_free(counted, now_ms)
        wait_ms = max(WINDOW_MS, reset_ms) if excess > counted else self._wait_to_free(excess, now_ms)
        return Reading(reserved + counted, wait_ms, reset_ms)

    def counts(self, name: str) -> list[AddToRate]:
        """The operations that rebuild this window in an empty one. Nothing may be owed."""
        return [AddToRate(name, second.count, second.latest_ms) for second in self._seconds]

    def _wait_to_free(self, count: int, now_ms: int) -> int:
        """Milliseconds until `count` is forgotten. While any is owed, each minute frees as the first does."""
        if count <= 0:
            return 0
        minutes, before = divmod(count - 1, self._total)
        if before < self._total - (second := self._seconds[-1]).count:
            for second in self._seconds:
                if (before := before - second.count) < 0:
                    break
        return second.latest_ms + (minutes + 1) * WINDOW_MS - now_ms

    def _insert(self, count: int, at_ms: int) -> None:
        self._total += count
        place = len(self._seconds)
        while place and self._seconds[place - 1].latest_ms // 1000 > at_ms // 1000:
            place -= 1
        if place and (second := self._seconds[place - 1]).latest_ms // 1000 == at_ms // 1000:
            second.latest_ms = max(second.latest_ms, at_ms)
            second.count += count
        else:
            self._seconds.insert(place, _Second(at_ms, count))

    def _forget(self, now_ms: int) -> None:
        if self._owed:  # whole minutes at once, since there may be very many
            total, idle_ms = self._total, max(now_ms - self._seconds[-1].latest_ms, 0)
            minutes = min(self._owed // total, idle_ms // WINDOW_MS)
            self._owed -= minutes * total
            for second in self._seconds:
                second.latest_ms += minutes * WINDOW_MS
        while self._seconds and self._seconds[0].latest_ms + WINDOW_MS <= now_ms:
            oldest = self._seconds.pop(0)
            self._total -= oldest.count
            if repaid := min(oldest.count, self._owed):
                self._owed -= repaid
                self._insert(repaid, oldest.latest_ms + WINDOW_MS)
