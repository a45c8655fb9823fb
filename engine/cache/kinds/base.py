from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from engine.cache.pool import BlockPool
from engine.messages import Keep

if TYPE_CHECKING:
    from engine.scheduler.sequence import Chunk, Sequence

Named = dict[bytes, int]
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

    def names(self, sequence: "Sequence", pages: range) -> list[bytes]:
        return self.tagged(sequence.hashes.blocks(sequence.tokens, pages.start, pages.stop))

    def tagged(self, block_hashes: list[bytes]) -> list[bytes]:
        return [one + self._tag for one in block_hashes] if self._tag else block_hashes

    def tail(self, offset: int) -> range:
        """The pages that it takes to resume there."""
        return range(max(0, offset // self.block_size - self.reach), offset // self.block_size)

    def resumable(self, block_hashes: list[bytes], exists: Callable[[bytes], bool]) -> Iterator[int]:
        """The numbers of leading blocks after which a prompt can resume."""
        unbroken = 0
        for count, block_hash in enumerate(block_hashes, 1):
            unbroken = unbroken + 1 if exists(block_hash + self._tag) else 0
            if unbroken >= min(count, self.reach):
                yield count

    def pages_of(self, keep: Keep) -> range:
        raise NotImplementedError

    def needed(self, sequence: "Sequence", offset: int) -> int:
        """The pages that it would hold if it resumed at `offset`."""
        raise NotImplementedError

    def open(self, sequence: "Sequence", pages: list[int], known_tokens: int) -> None:
        """With those pages, the tail first. Its first `known_tokens` were computed before, by anyone."""
        raise NotImplementedError

    def held(self, sequence: "Sequence") -> int:
        raise NotImplementedError

    def lacking(self, sequence: "Sequence", drafts: int) -> int:
        """For its next step, or for so many `drafts` in this one."""
        raise NotImplementedError

    def grow(self, sequence: "Sequence", drafts: int, pages: list[int]) -> None:
        """By the pages that it lacked."""
        raise NotImplementedError

    def begin(self, chunks: list["Chunk"], spare_page: Callable[[], list[int] | None]) -> None:
        """The chunks are about to be computed."""

    def commit(self, chunk: "Chunk") -> Named:
        """Offers what the chunk completed for reuse. Returns the pages that its sequence let go of."""
        raise NotImplementedError

    def roll_back(self, sequence: "Sequence") -> None:
        """What was computed past its tokens was for drafts that were wrong."""

    def computed(self, sequence: "Sequence") -> Named:
        """Of the pages that it holds."""
        raise NotImplementedError

    def close(self, sequence: "Sequence") -> None:
        raise NotImplementedError
