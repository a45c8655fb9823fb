"""Latency histograms with buckets that grow by 4%. Unlike percentiles, they add up over workers and days."""

import math
from bisect import bisect_left
from itertools import accumulate

from msgspec import Struct

Histogram = dict[int, int]

_GROWTH = 1.04  # stored buckets depend on it
_SHORTEST_MS = 0.001


class Percentiles(Struct, frozen=True):
    p50: float
    p95: float
    p99: float


def observe(histogram: Histogram, milliseconds: float) -> None:
    bucket = round(math.log(max(milliseconds, _SHORTEST_MS), _GROWTH))
    histogram[bucket] = histogram.get(bucket, 0) + 1


def percentiles_of(histogram: Histogram) -> Percentiles | None:
    if not (buckets := sorted(histogram)):
        return None
    ranks = list(accumulate(histogram[bucket] for bucket in buckets))
    found = (buckets[bisect_left(ranks, ranks[-1] * percent / 100)] for percent in (50, 95, 99))
    return Percentiles(*(round(_GROWTH**bucket, 3) for bucket in found))
