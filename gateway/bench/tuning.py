"""Looks for the settings with the best goodput, one setting at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gateway.bench.report import Report

Settings = Mapping[str, object]

_CLEAR_GAIN = 1.03  # less is within the noise of one run


@dataclass(frozen=True)
class Trial:
    settings: Settings
    report: Report

    def beats(self, other: "Trial") -> bool:
        """While neither has goodput, the quicker is nearer to it. Failing requests is no gain."""
        own, theirs = self.report, other.report
        if own.completed < theirs.completed and own.within_targets <= theirs.within_targets:
            return False
        if own.goodput or theirs.goodput:
            return own.goodput > theirs.goodput * _CLEAR_GAIN
        return own.requests_per_second > theirs.requests_per_second * _CLEAR_GAIN


def best_of(
    first: Trial, candidates: Mapping[str, Sequence[object]], measure: Callable[[Settings], Report | None]
) -> Trial:
    """Each value is tried with the best other settings so far. `measure` gives `None` if they cannot run."""
    best = first
    for name, values in candidates.items():
        for value in (one for one in values if one != first.settings[name]):
            settings = {**best.settings, name: value}
            if (report := measure(settings)) and (trial := Trial(settings, report)).beats(best):
                best = trial
    return best
