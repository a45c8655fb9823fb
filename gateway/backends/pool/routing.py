"""Which replica gets a prompt: the one that has most of it, unless another has much less to do."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

_SLACK = 2  # requests by which loads differ by chance
_POPULAR = 3
_MOST_KEYS = 4096
_MEMORY = 1000  # requests, after which the counts of recent ones are halved


class CachedPrefix(NamedTuple):
    """The longest prefix of a prompt that a replica is known to have."""

    tokens: int = 0
    key: bytes = b""


class ReplicaRouter:
    """Chooses among replicas, which it knows by their numbers."""

    def __init__(self) -> None:
        self._recent: Counter[int] = Counter()
        self._diversions: Counter[bytes] = Counter()  # how often a prefix has kept a request from the idlest

    def choose(self, loads: Mapping[int, int], cached: Mapping[int, CachedPrefix]) -> int:
        """One of the replicas in `loads`, which has the number of requests at each."""
        tokens = {number: cached.get(number, CachedPrefix()).tokens for number in loads}
        idlest = min(loads, key=lambda number: (loads[number], self._recent[number]))
        holder = min(loads, key=lambda number: (-tokens[number], loads[number], self._recent[number]))
        saved, excess = tokens[holder] - tokens[idlest], loads[holder] - loads[idlest]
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
