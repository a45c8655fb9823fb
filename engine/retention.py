"""Carries out a request's `Retention`."""

from collections.abc import Iterator

from engine.cache.files import Shelf
from engine.cache.tiers import Tiers
from engine.messages import Keep, Retention
from engine.scheduler.sequence import Sequence


class Retainer:
    """`sequence` is the request's first choice, which computes the prompt."""

    def __init__(self, retention: Retention, sequence: Sequence, tiers: Tiers, block_size: int) -> None:
        self._retention = retention
        self._sequence = sequence
        self._tiers = tiers
        self._block_size = block_size
        self._added_ms = tiers.clock()
        sequence.will_be_kept = bool(retention.new)

    def awaited_blocks(self) -> Iterator[bytes]:
        """They must not expire while the request is queued."""
        for keep in self._retention.renewed:
            yield from self._hashes(keep)

    def started(self) -> None:
        for keep in self._retention.renewed:
            self._tiers.renew(self._hashes(keep), keep.until_ms)

    def prefilled(self) -> None:
        """The renewed blocks too, in case they were lost and have now been computed again."""
        shelf = Shelf.of(self._retention.owner, self._retention.epoch)
        delay_ms = self._tiers.clock() - self._added_ms if self._retention.new else 0
        for keep in (*self._retention.renewed, *self._retention.new):
            blocks = self._sequence.blocks[keep.start // self._block_size :]
            self._tiers.keep(
                shelf, dict(zip(self._hashes(keep), blocks, strict=False)), keep.until_ms + delay_ms
            )
        self._sequence.will_be_kept = False

    def _hashes(self, keep: Keep) -> list[bytes]:
        stop = min(keep.stop, self._sequence.prompt_length) // self._block_size
        return self._sequence.hashes.blocks(self._sequence.tokens, keep.start // self._block_size, stop)
