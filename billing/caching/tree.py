"""A radix tree with a value for each block of many prompts. Its cost goes by forks, and not by blocks."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from saltgate.billing.caching.prefixes import HASH_LENGTH, hash_at

V = TypeVar("V")


@dataclass(eq=False, slots=True)
class RadixNode(Generic[V]):
    """Consecutive blocks. A prompt that forks from a node goes on in another, and splits nothing.

    `segments` divide its tokens from `start` on: each is where it stops, and the value of its blocks.
    """

    key: str
    start: int
    block_hashes: str
    segments: list[tuple[int, V]]

    @property
    def stop(self) -> int:
        return self.segments[-1][0] if self.segments else self.start

    def ranges(self) -> Iterator[tuple[int, int, V]]:
        start = self.start
        for stop, value in self.segments:
            yield start, stop, value
            start = stop

    def change(self, start: int, stop: int, alter: Callable[[V], V]) -> None:
        before, self.segments = list(self.ranges()), []
        for own_start, own_stop, value in before:
            low, high = max(own_start, start), min(own_stop, stop)
            if low < high:
                self.extend(low, value)
                self.extend(high, alter(value))
            self.extend(own_stop, value)

    def extend(self, stop: int, value: V) -> None:
        if stop > self.stop:
            if self.segments and self.segments[-1][1] == value:
                self.segments.pop()
            self.segments.append((stop, value))


class RadixMatch(NamedTuple, Generic[V]):
    """A node on a prompt's path, and the offset up to which the prompt matches it."""

    node: RadixNode[V]
    stop: int


class RadixTree(Generic[V]):
    """Finds a node by its first hash and matches it by bisection, as a hash covers all blocks before it."""

    def __init__(self, blank: V) -> None:
        self.nodes: dict[str, RadixNode[V]] = {}
        self._blank = blank

    def walk(self, block_hashes: str, block_size: int) -> list[RadixMatch[V]]:
        path, matched = [], 0
        while node := self.nodes.get(_key(block_hashes, matched)):
            matched += _shared(node.block_hashes, block_hashes, matched)
            path.append(RadixMatch(node, (matched - 1) * block_size))
        return path

    def grow(self, block_hashes: str, block_size: int) -> list[RadixMatch[V]]:
        """Add the blocks that are not there yet, and return the path that `walk` would."""
        path, stop = self.walk(block_hashes, block_size), (len(block_hashes) // HASH_LENGTH - 1) * block_size
        start, matched = (path[-1].stop, path[-1].stop // block_size + 1) if path else (0, 0)
        if rest := block_hashes[matched * HASH_LENGTH :]:
            if path and path[-1].node.stop == start:
                node = path.pop().node
            else:
                key = _key(block_hashes, matched)
                node = self.nodes[key] = RadixNode(key, start, "", [])
            node.block_hashes += rest
            node.extend(stop, self._blank)
            path.append(RadixMatch(node, stop))
        return path


def ranges_on(path: list[RadixMatch[V]]) -> Iterator[tuple[int, int, V]]:
    for node, last in path:
        yield from ((start, min(stop, last), value) for start, stop, value in node.ranges() if start < last)


def change_on(path: list[RadixMatch[V]], start: int, stop: int, alter: Callable[[V], V]) -> None:
    for node, last in path:
        node.change(start, min(stop, last), alter)


def _key(block_hashes: str, index: int) -> str:
    return hash_at(block_hashes, 0) + hash_at(block_hashes, index)


def _shared(own: str, block_hashes: str, first: int) -> int:
    indices = range(len(own) // HASH_LENGTH)
    return bisect_left(indices, True, key=lambda at: hash_at(own, at) != hash_at(block_hashes, first + at))
