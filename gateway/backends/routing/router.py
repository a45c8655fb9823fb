"""Which server gets a prompt: the one that has most of it, unless another has much less to do."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

_SLACK = 2  # requests by which loads differ by chance
_POPULAR = 3
_MOST_KEYS = 4096
_MEMORY = 1000  # requests, after which the counts of recent ones are halved


class CachedPrefix(NamedTuple):
    """The longest prefix of a prompt that a server is known to have."""

    tokens: int = 0
    key: bytes = b""


class Router:
    """Chooses among servers, which it knows by their numbers. Those without `weights` are equal."""

    def __init__(self, weights: Mapping[int, int] | None = None) -> None:
        self._weights = weights or {}
        self._recent: Counter[int] = Counter()
        self._diversions: Counter[bytes] = Counter()  # how often a prefix has kept a request from the idlest

    def choose(self, loads: Mapping[int, int], cached: Mapping[int, CachedPrefix]) -> int:
        """One of the servers in `loads`, which has the number of requests at each."""
        tokens = {number: cached.get(number, CachedPrefix()).tokens for number in loads}
        weights = {number: self._weights.get(number, 1) for number in loads}
        busy = {one: (loads[one] / weight, self._recent[one] / weight) for one, weight in weights.items()}
        idlest = min(loads, key=busy.__getitem__)
        holder = min(loads, key=lambda number: (-tokens[number], busy[number]))
        saved, excess = tokens[holder] - tokens[idlest], loads[holder] - busy[idlest][0] * weights[holder]
        spills = saved and (excess > _SLACK + math.sqrt(saved) / 4 or self._is_popular(cached[holder].key))
        self._note(chosen := idlest if spills else holder)
        return chosen

    def _is_popular(self, key: bytes) -> bool:
        """A conversation moves on with each turn. A prefix that many begin with is worth another copy."""
        if len(self._diversions) > _MOST_KEYS:
            self._diversions.clear()
        self._diversions[key] += 1
        return self._diversions[key] % _POPULAR == 0

    def _note(self, number: int) -> None:
        self._recent[number] += 1
        if self._recent.total() > _MEMORY:
            self._recent = Counter({one: count // 2 for one, count in self._recent.items()})
