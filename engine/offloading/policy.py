"""Which experts stay on the device, from how often each has been read. It imports no torch."""

import numpy as np
from numpy.typing import NDArray

REVIEW_STEPS = 16
_HALF_LIFE_STEPS = 512  # of a read's weight in an expert's score
_DEVIATIONS = 2  # by which two scores must differ, since a count of n varies by its root by chance alone
_SWAP_READS = 2  # a swap moves one expert each way
_MISSES_A_SWAP = 32  # so swaps add at most a sixteenth to the bytes that cross


class ExpertPolicy:
    """Keeps the most read of some experts of one size resident. The number of those never changes."""

    def __init__(self, is_resident: NDArray[np.bool_]) -> None:
        self.is_resident = is_resident
        self._scores = np.zeros(len(is_resident))

    def review(self, reads: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Takes each expert's reads in the last `REVIEW_STEPS`. Gives pairs of one to evict and to fetch."""
        self._scores = scores = self._scores * 0.5 ** (REVIEW_STEPS / _HALF_LIFE_STEPS) + reads
        ranked = np.argsort(scores, kind="stable")
        coldest, hottest = ranked[self.is_resident[ranked]], ranked[~self.is_resident[ranked]][::-1]
        affordable = -(-reads[hottest].sum() // _MISSES_A_SWAP)
        most = min(len(coldest), len(hottest), affordable)
        coldest, hottest = coldest[:most], hottest[:most]
        cold, hot = scores[coldest], scores[hottest]
        pays = hot - cold > _SWAP_READS + _DEVIATIONS * np.sqrt(hot + cold)
        evicted, fetched = coldest[pays], hottest[pays]
        self.is_resident[evicted], self.is_resident[fetched] = False, True
        return list(zip(evicted.tolist(), fetched.tolist(), strict=True))
