from dataclasses import dataclass

from gateway.admission.operations import WINDOW_MS, Count, Reading


@dataclass(slots=True)
class _Second:
    latest_ms: int
    count: int


class Window:
    """A count over the last minute, kept by the second.

    A second is forgotten a minute after its latest addition, so no 60 seconds ever hold more than the limit.
    """

    def __init__(self) -> None:
        self._seconds: list[_Second] = []  # oldest first

    def add(self, count: int, at_ms: int, now_ms: int) -> None:
        self._forget(now_ms)
        place = len(self._seconds)
        while place and self._seconds[place - 1].latest_ms // 1000 > at_ms // 1000:
            place -= 1
        if place and (second := self._seconds[place - 1]).latest_ms // 1000 == at_ms // 1000:
            second.latest_ms = max(second.latest_ms, at_ms)
            second.count += count
        else:
            self._seconds.insert(place, _Second(at_ms, count))

    def read(self, limit: int, reserved: int, needed: int, now_ms: int) -> Reading:
        self._forget(now_ms)
        used = reserved + sum(second.count for second in self._seconds)
        excess, wait_ms = used + needed - limit, 0
        for second in self._seconds:
            if excess <= 0:
                break
            excess -= second.count
            wait_ms = second.latest_ms + WINDOW_MS - now_ms
        reset_ms = self._seconds[-1].latest_ms + WINDOW_MS - now_ms if self._seconds else 0
        return Reading(used, WINDOW_MS if excess > 0 else wait_ms, reset_ms)

    def counts(self, name: str) -> list[Count]:
        """What makes an empty window the same as this one."""
        return [Count(name, second.count, second.latest_ms) for second in self._seconds]

    def _forget(self, now_ms: int) -> None:
        while self._seconds and self._seconds[0].latest_ms + WINDOW_MS <= now_ms:
            del self._seconds[0]
