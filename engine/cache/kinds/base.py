"""The interface of one kind of cache."""

from collections.abc import Callable, Iterator, Sequence

from saltgate.engine.cache.pool import BlockPool
from saltgate.engine.cache.sequence import CachedSequence, ChunkBounds
from saltgate.engine.messages import RetainedRange

PagesByHash = dict[bytes, int]
"""Computed pages, by name."""


class Cache:
    """The pages of all layers of one kind. Page `i` of a sequence is named after its block `i`.

    To resume after a block takes the last `reach` pages up to there. A sequence gets at once what its whole
    prompt needs, or two prompts could take each other's pages for ever.
    """

    reach: int
    spare_pages = 0  # that admission leaves free for those who run already

    def __init__(self, kind: int, pool: BlockPool) -> None:
        self.kind = kind
        self.pool = pool
        self.block_size = pool.block_size
        self._tag = bytes([kind]) if kind else b""

    def names(self, sequence: CachedSequence, pages: range) -> list[bytes]:
        return self.tagged(sequence.hashes.blocks(sequence.tokens, pages.start, pages.stop))

    def tagged(self, block_hashes: list[bytes]) -> list[bytes]:
        return [one + self._tag for one in block_hashes] if self._tag else block_hashes

    def tail(self, offset: int) -> range:
        """The indices of the pages that it takes to resume at `offset`."""
        return range(max(0, offset // self.block_size - self.reach), offset // self.block_size)

    def resumable(self, block_hashes: list[bytes], exists: Callable[[bytes], bool]) -> Iterator[int]:
        """The numbers of leading blocks after which a prompt can resume."""
        unbroken = 0
        for count, block_hash in enumerate(block_hashes, 1):
            unbroken = unbroken + 1 if exists(block_hash + self._tag) else 0
            if unbroken >= min(count, self.reach):
                yield count

    def pages_of(self, extent: RetainedRange) -> range:
        raise NotImplementedError

    def needed(self, sequence: CachedSequence, offset: int) -> int:
        """The number of pages that the sequence would hold if it resumed at `offset`."""
        raise NotImplementedError

    def open(self, sequence: CachedSequence, pages: list[int], known_tokens: int) -> None:
        """Gives a sequence its pages, tail first. Some sequence has computed its first `known_tokens`."""
        raise NotImplementedError

    def held(self, sequence: CachedSequence) -> int:
        raise NotImplementedError

    def lacking(self, sequence: CachedSequence, drafts: int) -> int:
        """The number of pages that the sequence lacks for its next step, or for `drafts` in this one."""
        raise NotImplementedError

    def grow(self, sequence: CachedSequence, drafts: int, pages: list[int]) -> None:
        """Gives the sequence the pages that it lacked."""
        raise NotImplementedError

    def begin(self, chunks: Sequence[ChunkBounds], spare_page: Callable[[], list[int] | None]) -> None:
        """Prepares for a step that is about to compute these chunks."""

    def commit(self, chunk: ChunkBounds) -> PagesByHash:
        """Offers what the chunk completed for reuse. Returns the pages that its sequence let go of."""
        raise NotImplementedError

    def roll_back(self, sequence: CachedSequence) -> None:
        """Releases what the sequence holds for drafts that were rejected."""

    def computed(self, sequence: CachedSequence) -> PagesByHash:
        """The computed pages that the sequence holds."""
        raise NotImplementedError

    def close(self, sequence: CachedSequence) -> None:
        raise NotImplementedError
