"""The keys and values of attention, in blocks of tokens."""

import sys

from saltgate.engine.cache.kinds.base import Cache, PagesByHash
from saltgate.engine.cache.pool import BlockPool
from saltgate.engine.cache.sequence import CachedSequence, ChunkBounds
from saltgate.engine.messages import RetainedRange


class FullCache(Cache):
    reach = sys.maxsize

    def pages_of(self, extent: RetainedRange) -> range:
        return range(extent.start // self.block_size, extent.stop // self.block_size)

    def needed(self, sequence: CachedSequence, offset: int) -> int:
        return self._table_size(offset, offset, len(sequence.tokens)) - self.tail(offset).start

    def open(self, sequence: CachedSequence, pages: list[int], known_tokens: int) -> None:
        self._table(sequence).extend([0] * self._first_held(sequence) + pages)

    def held(self, sequence: CachedSequence) -> int:
        return len(self._table(sequence)) - self._first_held(sequence)

    def lacking(self, sequence: CachedSequence, drafts: int) -> int:
        length = len(sequence.tokens) + drafts if drafts else sequence.expected_length
        wanted = self._table_size(sequence.computed, sequence.scheduled, length)
        return max(0, wanted - len(self._table(sequence)))

    def grow(self, sequence: CachedSequence, drafts: int, pages: list[int]) -> None:
        self._table(sequence).extend(pages)

    def commit(self, chunk: ChunkBounds) -> PagesByHash:
        sequence, start, stop = chunk
        if not (filled := range(start // self.block_size, stop // self.block_size)):
            return {}
        for name, block in self._named(sequence, filled).items():
            self.pool.publish(block, name)
        passed = self._named(sequence, range(self.tail(start).start, self.tail(stop).start))
        self.pool.release(list(passed.values()))
        return passed

    def computed(self, sequence: CachedSequence) -> PagesByHash:
        return self._named(sequence, self.tail(sequence.computed))

    def close(self, sequence: CachedSequence) -> None:
        self.pool.release(self._table(sequence)[self._first_held(sequence) :])

    def _table(self, sequence: CachedSequence) -> list[int]:
        return sequence.blocks

    def _table_size(self, computed: int, scheduled: int, length: int) -> int:
        return self.pool.blocks_for(length)

    def _first_held(self, sequence: CachedSequence) -> int:
        return self.tail(sequence.computed).start

    def _named(self, sequence: CachedSequence, pages: range) -> PagesByHash:
        blocks = self._table(sequence)[pages.start : pages.stop]
        return dict(zip(self.names(sequence, pages), blocks, strict=True))


class WindowCache(FullCache):
    """The cache of sliding-window layers, in which a sequence has blocks for its window and one step.

    Blocks that the window has passed are released. They keep their place in the table, and are never read.
    """

    def __init__(self, kind: int, pool: BlockPool, token_budget: int, window: int) -> None:
        super().__init__(kind, pool)
        self._step_blocks = pool.blocks_for(token_budget) + 1
        self.reach = max(1, pool.blocks_for(window - 1))

    def _table(self, sequence: CachedSequence) -> list[int]:
        return sequence.window_blocks

    def _table_size(self, computed: int, scheduled: int, length: int) -> int:
        ahead = max(self.tail(computed).start + self.reach, scheduled // self.block_size) + self._step_blocks
        return min(self.pool.blocks_for(length), ahead)


def least_window_tokens(window: int, token_budget: int, block_size: int) -> int:
    """The smallest window pool, in tokens, with which a sequence of any length can go on."""
    return window + token_budget + 4 * block_size
