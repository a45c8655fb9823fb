"""Learns how long a step takes on this machine, from the steps that run."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A token costs little while the weights' reading hides it, and more later. So each range has its own slope.
_RANGES = list(pairwise([*(2**power for power in range(11)), 2**30]))
_SMOOTHING = 0.05
_STEP_WEIGHT = 0.25  # the weight of a step in the mean of those like it
_HALF_LIFE_STEPS = 256
_LEAST_WEIGHT = 0.1
_STEPS_BETWEEN_FITS = 8
_REFIT_ERROR = 1.2
_MOST_NOTED = 16

Numbers = NDArray[np.float64]


class StepSize(NamedTuple):
    tokens: int = 0
    samples: int = 0
    context: int = 0  # cached tokens that are read
    pairs: float = 0  # of a token and one that it attends to

    def plus(self, start: int, count: int, samples: int = 0) -> "StepSize":
        """This size with `count` more tokens of one sequence."""
        return StepSize(
            self.tokens + count,
            self.samples + samples,
            self.context + start + count,
            self.pairs + count * (start + count / 2),
        )

    def plus_encoding(self, tokens: int) -> "StepSize":
        """This size with as much work in the vision tower as so many tokens are."""
        return self._replace(tokens=self.tokens + tokens) if tokens else self

    def features(self) -> list[float]:
        in_ranges = (max(0, min(self.tokens, stop) - start) for start, stop in _RANGES)
        return [*in_ranges, 1, self.samples, self.context, self.pairs]


@dataclass(slots=True)
class _SizeBucket:
    """The recent mean of steps of about one size."""

    features: Numbers
    seconds: float
    last_step: int


class StepTimes:
    def __init__(self) -> None:
        self.most_tokens_seen = 0
        self._buckets: dict[tuple[int, int], _SizeBucket] = {}
        self._costs: list[float] = [0.0] * len(StepSize().features())
        self._errors: deque[float] = deque([1.0], maxlen=64)
        self._steps = self._next_fit = 0
        self._is_stale = False
        self._noted: list[tuple[StepSize, float]] = []

    @property
    def margin(self) -> float:
        """The factor by which all but about one step in thirty stay within their estimate."""
        self._catch_up()
        return max(1.0, sorted(self._errors)[-1 - len(self._errors) // 32])

    def seconds(self, size: StepSize) -> float:
        self._catch_up()
        if self._is_stale:  # fitted only now, so that an engine which needs no estimates pays for none
            self._costs, self._next_fit = self._fit().tolist(), self._steps + _STEPS_BETWEEN_FITS
            self._is_stale = False
        return self._by_last_fit(size)

    def _by_last_fit(self, size: StepSize) -> float:
        return sum(cost * feature for cost, feature in zip(self._costs, size.features(), strict=True))

    def learn(self, size: StepSize, seconds: float) -> None:
        """Notes a step. The work is done for several at once, as each step empties the processor's caches."""
        self.most_tokens_seen = max(self.most_tokens_seen, size.tokens)
        self._noted.append((size, seconds))
        if len(self._noted) == _MOST_NOTED:
            self._catch_up()

    def _catch_up(self) -> None:
        for size, seconds in self._noted:
            self._take_in(size, seconds)
        self._noted.clear()

    def _take_in(self, size: StepSize, seconds: float) -> None:
        self._steps += 1
        key = size.tokens.bit_length(), (size.context // 128).bit_length()
        features = np.array(size.features())
        error = seconds / (self._by_last_fit(size) or seconds)
        if bucket := self._buckets.get(key):
            self._errors.append(min(error, 2))
            bucket.features += _STEP_WEIGHT * (features - bucket.features)
            capped = min(seconds, 3 * bucket.seconds)  # a stall teaches nothing
            bucket.seconds += _STEP_WEIGHT * (capped - bucket.seconds)
            bucket.last_step = self._steps
        else:
            self._buckets[key] = _SizeBucket(features.astype(np.float64), seconds, self._steps)
        was_foreseen = bucket and 1 / _REFIT_ERROR < error < _REFIT_ERROR
        self._is_stale |= self._steps >= self._next_fit or not was_foreseen

    def _fit(self) -> Numbers:
        """Fits costs by least squares on relative errors. An unseen range takes its neighbour's slope."""
        buckets = list(self._buckets.values())
        ages = np.array([self._steps - bucket.last_step for bucket in buckets])
        weights = np.maximum(0.5 ** (ages / _HALF_LIFE_STEPS), _LEAST_WEIGHT)
        observed = np.array([bucket.features / bucket.seconds for bucket in buckets]) * weights[:, None]
        tokens_a_second = max(
            (1 + bucket.features[: len(_RANGES)].sum()) / bucket.seconds for bucket in buckets
        )
        bends = np.diff(np.eye(len(_RANGES), len(self._costs)), axis=0) * _SMOOTHING * tokens_a_second
        return _solve_not_negative(np.vstack([observed, bends]), np.append(weights, np.zeros(len(bends))))


def _solve_not_negative(matrix: Numbers, wanted: Numbers) -> Numbers:
    scales = np.linalg.norm(matrix, axis=0) + 1e-30
    solution, is_free = np.zeros(len(scales)), np.ones(len(scales), bool)
    while True:
        solution[is_free] = np.linalg.lstsq((matrix / scales)[:, is_free], wanted, rcond=1e-3)[0]
        if solution[lowest := solution.argmin()] >= 0:
            unscaled: Numbers = solution / scales
            return unscaled
        solution[lowest], is_free[lowest] = 0, False
