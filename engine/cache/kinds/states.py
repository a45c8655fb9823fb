"""The cache of recurrent state. A page is the state of every recurrent layer after some token.

A step reads the page at its chunk's start, and saves the state wherever the sequence has a page. That one
rule moves a sequence on, resumes it without a copy, takes snapshots within a chunk, and rolls back drafts.
"""

from collections.abc import Callable, Sequence

from saltgate.engine.cache.kinds.base import Cache, PagesByHash
from saltgate.engine.cache.pool import SnapshotPool
from saltgate.engine.cache.sequence import CachedSequence, ChunkBounds, RecurrentState
from saltgate.engine.messages import UNSETTLED_TOKENS, RetainedRange

_MOST_BREAKPOINTS = 4
LEAST_PAGES = 4 + _MOST_BREAKPOINTS
"""What one sequence may need: its own page, one to resume from, two for a grammar, and its breakpoints'."""


class StateCache(Cache):
    """Hands out state pages. It leaves one free for each running sequence, so that snapshots can be taken."""

    reach = 1
    pool: SnapshotPool

    def pages_of(self, extent: RetainedRange) -> range:
        return self.tail(extent.stop if extent.start == extent.stop else 0)

    def needed(self, sequence: CachedSequence, offset: int) -> int:
        return len(self.tail(offset)) + 1 + len(self._required(sequence, offset))

    def open(self, sequence: CachedSequence, pages: list[int], known_tokens: int) -> None:
        start = sequence.computed
        offsets = [start] * bool(start) + self._required(sequence, start)
        *others, own = pages
        self.spare_pages += 1
        if start:
            self.pool.credit(others[0], start)
        settled = (sequence.prompt_length - UNSETTLED_TOKENS) // self.block_size * self.block_size
        lasting = {known_tokens, settled, *self._retained_offsets(sequence)}
        sequence.state = RecurrentState(own, dict(zip(offsets, others, strict=True)), lasting)

    def held(self, sequence: CachedSequence) -> int:
        return len(self._held(_state(sequence))) + 1

    def lacking(self, sequence: CachedSequence, drafts: int) -> int:
        return len(self._missing(sequence, drafts))

    def grow(self, sequence: CachedSequence, drafts: int, pages: list[int]) -> None:
        _state(sequence).pages.update(zip(self._missing(sequence, drafts), pages, strict=True))

    def begin(self, chunks: Sequence[ChunkBounds], spare_page: Callable[[], list[int] | None]) -> None:
        for sequence, start, stop in chunks:
            state = _state(sequence)
            for offset in (*state.lasting, stop // self.block_size * self.block_size):
                if start < offset <= stop and offset not in state.pages and (spare := spare_page()):
                    [state.pages[offset]] = spare
            state.pages.setdefault(stop, state.own)

    def commit(self, chunk: ChunkBounds) -> PagesByHash:
        sequence, start, stop = chunk
        state, passed = _state(sequence), PagesByHash()
        for offset, page in sorted(item for item in state.pages.items() if item[0] <= stop):
            name = self._name(sequence, offset)
            if offset < stop:
                del state.pages[offset]
            if name and offset > start and page != state.own:
                self._publish(state, offset, page, name)
            if offset < stop and page != state.own:
                self.pool.release([page])
                passed |= {name: page} if name else {}
        return passed

    def roll_back(self, sequence: CachedSequence) -> None:
        pages = _state(sequence).pages
        self.pool.release([pages.pop(offset) for offset in list(pages) if offset > sequence.computed])

    def computed(self, sequence: CachedSequence) -> PagesByHash:
        state, name = _state(sequence), self._name(sequence, sequence.computed)
        page = state.pages.get(sequence.computed, state.own)
        return {name: page} if name and page != state.own else {}

    def close(self, sequence: CachedSequence) -> None:
        self.pool.release(list(self._held(_state(sequence))))
        self.spare_pages -= 1

    def _required(self, sequence: CachedSequence, start: int, drafts: int = 0) -> list[int]:
        """The offsets after `start` that need a page to themselves."""
        length = len(sequence.tokens)
        stored = [offset for offset in self._retained_offsets(sequence) if offset > start]
        offsets = set(stored[-_MOST_BREAKPOINTS:])  # the new ones come last
        if sequence.may_recompute:
            offsets |= {sequence.expected_length - 1, sequence.expected_length}
        return sorted(one for one in (*offsets, *range(length + 1, length + drafts + 1)) if one > start)

    def _missing(self, sequence: CachedSequence, drafts: int) -> list[int]:
        required = self._required(sequence, sequence.scheduled, drafts)
        return [offset for offset in required if offset not in _state(sequence).pages]

    def _publish(self, state: RecurrentState, offset: int, page: int, name: bytes) -> None:
        if state.passing:
            self.pool.withdraw(state.passing)
        is_new = self.pool.publish(page, name)
        self.pool.credit(page, offset)
        state.passing = name if is_new and offset not in state.lasting else None

    def _name(self, sequence: CachedSequence, offset: int) -> bytes | None:
        return self.names(sequence, self.tail(offset))[0] if offset and not offset % self.block_size else None

    def _retained_offsets(self, sequence: CachedSequence) -> list[int]:
        return [extent.stop for extent in sequence.retained if self.pages_of(extent)]

    def _held(self, state: RecurrentState) -> set[int]:
        return {state.own, *state.pages.values()}


def _state(sequence: CachedSequence) -> RecurrentState:
    assert sequence.state
    return sequence.state
