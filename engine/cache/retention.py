"""Carries out a request's `Retention`."""

from msgspec.structs import replace

from saltgate.engine.cache.caches import Caches
from saltgate.engine.cache.files import CachePartition
from saltgate.engine.cache.kinds.base import PagesByHash
from saltgate.engine.cache.sequence import CachedSequence
from saltgate.engine.errors import NoRoomError
from saltgate.engine.messages import RetainedRange, Retention


class RetentionTracker:
    """Stores and renews a request's pages in the tiers, as its first choice computes the prompt.

    From `reserve` until the prompt is computed, its pages have their room, and none of them expires: the
    sequence skips those it finds. Raises `NoRoomError` if they do not fit `room_blocks`, or the disk fails.
    """

    def __init__(
        self, retention: Retention, sequence: CachedSequence, caches: Caches, room_blocks: int
    ) -> None:
        self._partition = CachePartition.of(retention.owner, retention.epoch)
        self._sequence = sequence
        self._caches = caches
        self._tiers = caches.tiers
        self._added_ms = self._tiers.clock()
        self._renewed, self._new = (
            _within(retained, sequence.prompt_length) for retained in (retention.renewed, retention.new)
        )
        self._names = {extent: caches.names(sequence, extent) for extent in self._renewed + self._new}
        self._wanted = {name for names in self._names.values() for name in names}
        lacking = self._tiers.room.lacking(self._wanted)
        if not lacking or self._fits(lacking, retention, room_blocks):
            sequence.retained, sequence.will_be_retained = self._renewed + self._new, bool(self._new)
        elif self._new or retention.copies != "optional":
            raise NoRoomError
        else:
            self._wanted.difference_update(lacking)

    def reserve(self) -> None:
        self._tiers.room.reserve(self._partition, self._wanted)

    def release(self) -> None:
        """Gives back the room of the pages that it has not stored."""
        self._tiers.room.release(self._partition, self._wanted)

    def started(self) -> None:
        for extent in self._renewed:
            self._tiers.renew(self._names[extent], extent.until_ms)

    def passed(self, pages: PagesByHash) -> None:
        """Stores pages that the sequence releases early. They expire unless it finishes its prompt."""
        if wanted := {name: page for name, page in pages.items() if name in self._wanted}:
            self._tiers.store(self._partition, wanted, self._tiers.clock())

    def prefilled(self) -> None:
        """Stores every retained page. That includes renewed ones, which may have been lost and recomputed."""
        delay_ms = self._tiers.clock() - self._added_ms if self._new else 0
        computed = self._caches.computed(self._sequence)
        held = {name: page for name, page in computed.items() if name in self._wanted}
        for extent, names in self._names.items():
            until_ms = extent.until_ms + delay_ms
            self._tiers.store(self._partition, {name: held[name] for name in names if name in held}, until_ms)
            self._tiers.renew((name for name in names if name not in held), until_ms)
        self._sequence.retained, self._sequence.will_be_retained = (), False
        self.release()

    def _fits(self, lacking: list[bytes], retention: Retention, room_blocks: int) -> bool:
        room, is_promised = self._tiers.room, bool(self._new) or retention.copies != "optional"
        if room.blocks_taken(lacking) > room_blocks or (is_promised and not self._tiers.has_room):
            return False
        if retention.copies == "spare" and any(room.lacking(self._names[one]) for one in self._renewed):
            return room.blocks_taken(lacking, self._partition) <= retention.share * room_blocks
        return True


def renew(ranges: list[RetainedRange], sequence: CachedSequence, caches: Caches) -> None:
    """Keeps those of a prompt's pages that are stored for longer, though another engine serves it."""
    for extent in _within(ranges, sequence.prompt_length):
        caches.tiers.renew(caches.names(sequence, extent), extent.until_ms)


def _within(retained: list[RetainedRange], length: int) -> list[RetainedRange]:
    cut = (
        replace(extent, stop=length) if extent.start < length < extent.stop else extent for extent in retained
    )
    return [extent for extent in cut if extent.stop <= length]
