from bisect import bisect_right
from collections.abc import Iterable

from prometheus_client import Histogram


class BatchHistogram(Histogram):
    """A histogram that takes many values at once. Each write takes a lock and a system call."""

    def observe_all(self, amounts: Iterable[float]) -> None:
        ordered, counted = sorted(amounts), 0
        self._sum.inc(sum(ordered))
        for bound, bucket in zip(self._upper_bounds, self._buckets, strict=True):
            if (below := bisect_right(ordered, bound)) > counted:
                bucket.inc(below - counted)
                counted = below
