"""Carries out a request's `Retention`."""

from msgspec.structs import replace

from engine.cache.caches import Caches
from engine.cache.files import Shelf
from engine.cache.kinds.base import Named
from engine.messages import Keep, Retention
from engine.scheduler.sequence import Sequence


class Retainer:
    """`sequence` is the request's first choice, which computes the prompt.

    Until it has, none of the `wanted` pages may expire: it skips those that are kept already.
    """

    def __init__(self, retention: Retention, sequence: Sequence, caches: Caches) -> None:
        self._shelf = Shelf.of(retention.owner, retention.epoch)
        self._sequence = sequence
        self._caches = caches
        self._tiers = caches.tiers
        self._added_ms = self._tiers.clock()
        self._renewed, self._new = (
            _within(keeps, sequence.prompt_length) for keeps in (retention.renewed, retention.new)
        )
        sequence.keeps, sequence.will_be_kept = self._renewed + self._new, bool(self._new)
        self._names = {keep: caches.names(sequence, keep) for keep in sequence.keeps}
        self.wanted = {name for names in self._names.values() for name in names}

    def started(self) -> None:
        for keep in self._renewed:
            self._tiers.renew(self._names[keep], keep.until_ms)

    def passed(self, pages: Named) -> None:
        """The sequence does not hold them to the prompt's end. If it never gets there, they expire."""
        if wanted := {name: page for name, page in pages.items() if name in self.wanted}:
            self._tiers.keep(self._shelf, wanted, self._tiers.clock())

    def prefilled(self) -> None:
        """The renewed blocks too, in case they were lost and have now been computed again."""
        delay_ms = self._tiers.clock() - self._added_ms if self._new else 0
        held = self._caches.computed(self._sequence)
        for keep, names in self._names.items():
            until_ms = keep.until_ms + delay_ms
            self._tiers.keep(self._shelf, {name: held[name] for name in names if name in held}, until_ms)
            self._tiers.renew((name for name in names if name not in held), until_ms)
        self._sequence.keeps, self._sequence.will_be_kept = (), False


def _within(keeps: list[Keep], length: int) -> list[Keep]:
    cut = (replace(keep, stop=length) if keep.start < length < keep.stop else keep for keep in keeps)
    return [keep for keep in cut if keep.stop <= length]
