"""What the caches know of a sequence. The scheduler's `Sequence` adds the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from saltgate.engine.cache.hashing import HashChain
from saltgate.engine.cache.transfers import PageLoad, PeerPages
from saltgate.engine.messages import RetainedRange

ChunkBounds = tuple["CachedSequence", int, int]
"""A sequence, and the start and stop of its tokens in one step."""


@dataclass(slots=True)
class RecurrentState:
    """A sequence's pages of recurrent state, by offset. All but its `own` are snapshots, written only once.

    Snapshots at the `lasting` offsets stay. Any other is for a sequence that is preempted or continued, and
    is withdrawn when the next one is taken. Until then, `passing` is its name.
    """

    own: int
    pages: dict[int, int]
    lasting: set[int] = field(default_factory=set)
    passing: bytes | None = None


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class CachedSequence:
    """Tokens, of which the first `computed` are in the caches, and the pages that hold those."""

    tokens: list[int]
    prompt_length: int
    hashes: HashChain
    computed: int = 0
    running_chunks: list[ChunkBounds] = field(default_factory=list)  # on the device now
    unscored: range = range(0)  # the positions in its prompt whose logits are still wanted
    may_recompute: bool = False  # its last token, as it must when its grammar's mask is late
    blocks: list[int] = field(default_factory=list)  # empty unless it is running
    window_blocks: list[int] = field(default_factory=list)
    state: RecurrentState | None = None
    load: PageLoad | None = None  # its own while it runs; before that, another's which brings its pages
    may_load: bool = True  # from RAM or disk
    peer_pages: PeerPages | None = None  # which it may fetch once
    retained: Sequence[RetainedRange] = ()  # to be stored once its prompt is computed
    will_be_retained: bool = False  # some of those ranges are new

    @property
    def scheduled(self) -> int:
        """The number of its tokens that are computed, or are being computed."""
        return self.running_chunks[-1][2] if self.running_chunks else self.computed

    @property
    def reusable(self) -> int:
        """The most tokens that it may take from the cache: those before the first whose logits it needs."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    @property
    def expected_length(self) -> int:
        """Its length, with the token that a running step will yield."""
        return max(len(self.tokens), self.scheduled + 1)
