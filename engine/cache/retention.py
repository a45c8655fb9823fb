"""Carries out a request's `Retention`."""

from msgspec.structs import replace

from saltgate.engine.cache.caches import Caches
from saltgate.engine.cache.files import CachePartition
from saltgate.engine.cache.kinds.base import PagesByHash
from saltgate.engine.cache.sequence import CachedSequence
from saltgate.engine.messages import RetainedRange, Retention


class RetentionTracker:
    """Stores and renews a request's pages in the tiers, as its first choice computes the prompt.

    Until the prompt is computed, none of the `wanted` pages may expire: the sequence skips those it finds.
    """

    def __init__(self, retention: Retention, sequence: CachedSequence, caches: Caches) -> None:
        self._partition = CachePartition.of(retention.owner, retention.epoch)
        self._sequence = sequence
        self._caches = caches
        self._tiers = caches.tiers
        self._added_ms = self._tiers.clock()
        self._renewed, self._new = (
            _within(retained, sequence.prompt_length) for retained in (retention.renewed, retention.new)
        )
        sequence.retained, sequence.will_be_retained = self._renewed + self._new, bool(self._new)
        self._names = {extent: caches.names(sequence, extent) for extent in sequence.retained}
        self.wanted = {name for names in self._names.values() for name in names}

    def started(self) -> None:
        for extent in self._renewed:
            self._tiers.renew(self._names[extent], extent.until_ms)

    def passed(self, pages: PagesByHash) -> None:
        """Stores pages that the sequence releases early. They expire unless it finishes its prompt."""
        if wanted := {name: page for name, page in pages.items() if name in self.wanted}:
            self._tiers.store(self._partition, wanted, self._tiers.clock())

    def prefilled(self) -> None:
        """Stores every retained page. That includes renewed ones, which may have been lost and recomputed."""
        delay_ms = self._tiers.clock() - self._added_ms if self._new else 0
        held = self._caches.computed(self._sequence)
        for extent, names in self._names.items():
            until_ms = extent.until_ms + delay_ms
            self._tiers.store(self._partition, {name: held[name] for name in names if name in held}, until_ms)
            self._tiers.renew((name for name in names if name not in held), until_ms)
        self._sequence.retained, self._sequence.will_be_retained = (), False


def _within(retained: list[RetainedRange], length: int) -> list[RetainedRange]:
    cut = (
        replace(extent, stop=length) if extent.start < length < extent.stop else extent for extent in retained
    )
    return [extent for extent in cut if extent.stop <= length]
