"""A value for every block of many prompts, at a cost that goes by forks and not by blocks."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from billing.caching.prefixes import WIDTH, fingerprint_at

V = TypeVar("V")


@dataclass(eq=False, slots=True)
class Run(Generic[V]):
    """Blocks that follow one another. A prompt that leaves a run goes on in another, and splits nothing.

    `stretches` divide its tokens from `start` on: each is where it stops, and the value of its blocks.
    """

    key: str
    start: int
    trail: str
    stretches: list[tuple[int, V]]

    @property
    def stop(self) -> int:
        return self.stretches[-1][0] if self.stretches else self.start

    def ranges(self) -> Iterator[tuple[int, int, V]]:
        start = self.start
        for stop, value in self.stretches:
            yield start, stop, value
            start = stop

    def change(self, start: int, stop: int, alter: Callable[[V], V]) -> None:
        before, self.stretches = list(self.ranges()), []
        for own_start, own_stop, value in before:
            low, high = max(own_start, start), min(own_stop, stop)
            if low < high:
                self.extend(low, value)
                self.extend(high, alter(value))
            self.extend(own_stop, value)

    def extend(self, stop: int, value: V) -> None:
        if stop > self.stop:
            if self.stretches and self.stretches[-1][1] == value:
                self.stretches.pop()
            self.stretches.append((stop, value))


class Step(NamedTuple, Generic[V]):
    """A run, as far as a prompt follows it."""

    run: Run[V]
    stop: int


class PrefixTree(Generic[V]):
    """A fingerprint covers all before it. So a run is found by its first, and matched by bisection."""

    def __init__(self, blank: V) -> None:
        self.runs: dict[str, Run[V]] = {}
        self._blank = blank

    def walk(self, trail: str, block_size: int) -> list[Step[V]]:
        path, matched = [], 0
        while run := self.runs.get(_key(trail, matched)):
            matched += _shared(run.trail, trail, matched)
            path.append(Step(run, (matched - 1) * block_size))
        return path

    def grow(self, trail: str, block_size: int) -> list[Step[V]]:
        """`walk`, after adding the blocks that were not there."""
        path, stop = self.walk(trail, block_size), (len(trail) // WIDTH - 1) * block_size
        start, matched = (path[-1].stop, path[-1].stop // block_size + 1) if path else (0, 0)
        if rest := trail[matched * WIDTH :]:
            if path and path[-1].run.stop == start:
                run = path.pop().run
            else:
                run = self.runs[_key(trail, matched)] = Run(_key(trail, matched), start, "", [])
            run.trail += rest
            run.extend(stop, self._blank)
            path.append(Step(run, stop))
        return path


def ranges_on(path: list[Step[V]]) -> Iterator[tuple[int, int, V]]:
    for run, last in path:
        yield from ((start, min(stop, last), value) for start, stop, value in run.ranges() if start < last)


def change_on(path: list[Step[V]], start: int, stop: int, alter: Callable[[V], V]) -> None:
    for run, last in path:
        run.change(start, min(stop, last), alter)


def _key(trail: str, index: int) -> str:
    return fingerprint_at(trail, 0) + fingerprint_at(trail, index)


def _shared(own: str, trail: str, first: int) -> int:
    return bisect_left(
        range(len(own) // WIDTH),
        True,
        key=lambda index: fingerprint_at(own, index) != fingerprint_at(trail, first + index),
    )
