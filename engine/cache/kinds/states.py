"""Running state. A page is the state of every recurrent layer after some token.

A step reads the page at its chunk's start, and saves the state wherever the sequence has a page. That one
rule moves a sequence on, resumes it without a copy, takes snapshots within a chunk, and takes back drafts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine.cache.kinds.base import Cache, Named
from engine.cache.pool import SnapshotPool
from engine.messages import UNSETTLED_TOKENS, Keep

if TYPE_CHECKING:
    from engine.scheduler.sequence import Chunk, Sequence

_MOST_BREAKPOINTS = 4
LEAST_PAGES = 4 + _MOST_BREAKPOINTS
"""For one sequence: also its own, one to resume from, and two for a grammar."""


@dataclass(slots=True)
class RunningState:
    """`pages` are by offset. Those that are not the sequence's `own` are written only once.

    Snapshots at the `lasting` offsets stay. Any other serves a sequence that is preempted or continued, and
    gives way to its next one: it is the `passing` one until then.
    """

    own: int
    pages: dict[int, int]
    lasting: set[int] = field(default_factory=set)
    passing: bytes | None = None


class StateCache(Cache):
    """Each running sequence counts for a spare page too, or a busy engine would take no snapshots."""

    reach = 1
    pool: SnapshotPool

    def pages_of(self, keep: Keep) -> range:
        return self.tail(keep.stop if keep.start == keep.stop else 0)

    def needed(self, sequence: "Sequence", offset: int) -> int:
        return len(self.tail(offset)) + 1 + len(self._required(sequence, offset))

    def open(self, sequence: "Sequence", pages: list[int], known_tokens: int) -> None:
        start = sequence.computed
        offsets = [start] * bool(start) + self._required(sequence, start)
        *others, own = pages
        self.spare_pages += 1
        if start:
            self.pool.credit(others[0], start)
        settled = (sequence.prompt_length - UNSETTLED_TOKENS) // self.block_size * self.block_size
        kept = (keep.stop for keep in sequence.keeps if self.pages_of(keep))
        sequence.state = RunningState(
            own, dict(zip(offsets, others, strict=True)), {known_tokens, settled, *kept}
        )

    def held(self, sequence: "Sequence") -> int:
        return len(self._held(_state(sequence))) + 1

    def lacking(self, sequence: "Sequence", drafts: int) -> int:
        return len(self._missing(sequence, drafts))

    def grow(self, sequence: "Sequence", drafts: int, pages: list[int]) -> None:
        _state(sequence).pages.update(zip(self._missing(sequence, drafts), pages, strict=True))

    def begin(self, chunks: list["Chunk"], spare_page: Callable[[], list[int] | None]) -> None:
        for sequence, start, stop in chunks:
            state = _state(sequence)
            for offset in (*state.lasting, stop // self.block_size * self.block_size):
                if start < offset <= stop and offset not in state.pages and (spare := spare_page()):
                    [state.pages[offset]] = spare
            state.pages.setdefault(stop, state.own)

    def commit(self, chunk: "Chunk") -> Named:
        sequence, start, stop = chunk
        state, passed = _state(sequence), Named()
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

    def roll_back(self, sequence: "Sequence") -> None:
        pages = _state(sequence).pages
        self.pool.release([pages.pop(offset) for offset in list(pages) if offset > sequence.computed])

    def computed(self, sequence: "Sequence") -> Named:
        state, name = _state(sequence), self._name(sequence, sequence.computed)
        page = state.pages.get(sequence.computed, state.own)
        return {name: page} if name and page != state.own else {}

    def close(self, sequence: "Sequence") -> None:
        self.pool.release(list(self._held(_state(sequence))))
        self.spare_pages -= 1

    def _required(self, sequence: "Sequence", start: int, drafts: int = 0) -> list[int]:
        """The offsets after `start` that need a page to themselves."""
        length = len(sequence.tokens)
        kept = [keep.stop for keep in sequence.keeps if self.pages_of(keep) and keep.stop > start]
        offsets = set(kept[-_MOST_BREAKPOINTS:])  # the new ones come last
        if sequence.guide:  # if its mask is late, the last token is computed again
            offsets |= {length - 1, length}
        return sorted(one for one in (*offsets, *range(length + 1, length + drafts + 1)) if one > start)

    def _missing(self, sequence: "Sequence", drafts: int) -> list[int]:
        required = self._required(sequence, sequence.scheduled, drafts)
        return [offset for offset in required if offset not in _state(sequence).pages]

    def _publish(self, state: RunningState, offset: int, page: int, name: bytes) -> None:
        if state.passing:
            self.pool.withdraw(state.passing)
        is_new = self.pool.publish(page, name)
        self.pool.credit(page, offset)
        state.passing = name if is_new and offset not in state.lasting else None

    def _name(self, sequence: "Sequence", offset: int) -> bytes | None:
        return self.names(sequence, self.tail(offset))[0] if offset and not offset % self.block_size else None

    def _held(self, state: RunningState) -> set[int]:
        return {state.own, *state.pages.values()}


def _state(sequence: "Sequence") -> RunningState:
    assert sequence.state
    return sequence.state
