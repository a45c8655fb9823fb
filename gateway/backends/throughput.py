import time
from collections import deque
from collections.abc import Callable

_WINDOW_SECONDS = 5


class Throughput:
    """How fast a running total has grown in the last few seconds, from samples of it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._samples: deque[tuple[float, int]] = deque()

    def sample(self, total: int) -> None:
        now, samples = self._clock(), self._samples
        if samples and total < samples[-1][1]:  # what counts has started again
            samples.clear()
        samples.append((now, total))
        while len(samples) > 2 and samples[1][0] <= now - _WINDOW_SECONDS:
            samples.popleft()

    @property
    def per_second(self) -> float:
        if len(self._samples) < 2:
            return 0
        (began, first), (_, last) = self._samples[0], self._samples[-1]
        return round((last - first) / (self._clock() - began), 1)
