"""The rules that prices and discounts share: when one starts, ends, gives way, and may be taken back."""

from collections.abc import Iterator
from datetime import datetime
from typing import Generic, Literal, TypeVar

from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_time
from saltgate.billing.prices.schemas import Discount, Price

Dated = TypeVar("Dated", bound=Price | Discount)
Status = Literal["scheduled", "current", "ended", "replaced", "withdrawn"]


class Timeline(Generic[Dated]):
    """Entries of which each takes over from the last. When one ends, no earlier one comes back.

    Of two with the same start, the one that was set later counts.
    """

    def __init__(self) -> None:
        self.entries: list[Dated] = []  # latest first, and none that is withdrawn

    def update(self, entry: Dated) -> None:
        self.entries = [other for other in self.entries if other.id != entry.id]
        if entry.withdrawn_at is None:
            self.entries.append(entry)
            self.entries.sort(key=_order, reverse=True)

    def at(self, moment: datetime) -> Dated | None:
        for entry in self.entries:
            if entry.effective_from <= moment:
                return entry if entry.effective_until is None or moment < entry.effective_until else None
        return None

    def after(self, entry: Dated) -> Dated | None:
        return next((other for other in reversed(self.entries) if _order(other) > _order(entry)), None)

    def starting_at(self, moment: datetime) -> list[Dated]:
        return [entry for entry in self.entries if entry.effective_from == moment]

    def hidden_by(self, entry: Dated) -> list[Dated]:
        return [other for other in self.starting_at(entry.effective_from) if other.id < entry.id]

    def changes(self) -> Iterator[datetime]:
        for entry in self.entries:
            yield from filter(None, (entry.effective_from, entry.effective_until))

    def status(self, entry: Dated, now: datetime) -> Status:
        if entry.withdrawn_at:
            return "withdrawn"
        if (applies := self.at(max(now, entry.effective_from))) and applies.id == entry.id:
            return "current" if entry.effective_from <= now else "scheduled"
        until, later = entry.effective_until, self.after(entry)
        return "ended" if until and (later is None or until <= later.effective_from) else "replaced"

    def to_withdraw(self, entry: Dated, now: datetime) -> list[Dated]:
        """The entry and those that it hides, which would otherwise take effect in its place."""
        if entry.withdrawn_at:
            return []
        if entry.effective_from <= now:
            remedy = "end it, or set a new one" if entry.tenant_id else "set a new one instead"
            raise ConflictError(f"This {_noun(entry)} has started, so it cannot be withdrawn; {remedy}.")
        return [entry, *self.hidden_by(entry)]

    def checked_end(self, entry: Dated, at: datetime | None, now: datetime) -> datetime:
        """When the entry ends if it is asked to at `at`, or now. Asking again changes nothing."""
        if (until := entry.effective_until) and until <= now and at in (None, until):
            return until
        self.refuse_if_over(entry, now)
        end, noun = checked_time(at or now, "at"), _noun(entry)
        if end < now:
            raise InvalidInputError(
                f"A {noun} cannot end in the past; leave 'at' out to end now.", param="at"
            )
        if entry.effective_from > now and end <= entry.effective_from:
            message = f"This {noun} has not started by then. Give a later 'at', or withdraw it."
            raise InvalidInputError(message, param="at")
        if (later := self.after(entry)) and later.effective_from < end:
            raise ConflictError(
                f"Another {noun}, {later.id}, takes over before then; end that one.", param="at"
            )
        return end

    def refuse_if_over(self, entry: Dated, now: datetime) -> None:
        if (status := self.status(entry, now)) not in ("current", "scheduled"):
            what = "has ended" if status == "ended" else f"has been {status}"
            raise ConflictError(f"This {_noun(entry)} {what}, so its end cannot change; set a new one.")


def refuse_the_past(entry: Price | Discount, now: datetime) -> None:
    if entry.effective_from < now:
        message = f"A {_noun(entry)} cannot start in the past; leave 'effective_from' out to start now."
        raise InvalidInputError(message, param="effective_from")


def _order(entry: Price | Discount) -> tuple[datetime, str]:
    return entry.effective_from, entry.id


def _noun(entry: Price | Discount) -> str:
    return type(entry).__name__.lower()
