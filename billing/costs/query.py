from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, Self

from saltgate.billing.core.clock import QUARTER_HOUR, round_down, round_up
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.metering.query import parse_range

Group = Literal["model", "member", "tenant_id"]

_GROUPS: dict[str, list[Group]] = {
    "model": ["model"],
    "member": ["model", "member"],  # a member's name is its own only within its model
    "tenant": ["tenant_id"],
    "tenant_id": ["tenant_id"],
}
_USUAL_RANGE = timedelta(days=30)


@dataclass(frozen=True, kw_only=True)
class MarginQuery:
    """What a report covers. The range is half-open, and by default the 30 days before `end` or now."""

    start: datetime | None = None
    end: datetime | None = None
    model: str | None = None
    tenant_id: str | None = None
    group_by: Sequence[Group] = ("model",)
    exchange: Exchange = field(default_factory=Exchange)

    @classmethod
    def parse(
        cls,
        *,
        start: str,
        end: str,
        timezone: str,
        exchange: Sequence[str],
        model: str | None = None,
        tenant_id: str | None = None,
        group_by: Sequence[str] = (),
    ) -> Self:
        """Read a query from text, where an empty value is the default."""
        low, high = parse_range(start, end, timezone)
        return cls(
            start=low,
            end=high,
            model=model or None,
            tenant_id=tenant_id,
            group_by=groups_named(",".join(group_by).replace(",", " ").split() or ["model"]),
            exchange=Exchange.parse(exchange),
        )

    def span(self, now: datetime) -> tuple[datetime, datetime]:
        """The range in whole quarters of an hour, up to this one: later hours have cost nothing yet."""
        latest = round_down(now) + QUARTER_HOUR
        end = min(round_up(self.end), latest) if self.end else latest
        return min(round_down(self.start or end - _USUAL_RANGE), end), end


def groups_named(names: Sequence[str]) -> list[Group]:
    if unknown := set(names) - _GROUPS.keys():
        raise InvalidInputError.of("group_by", f"takes model, member and tenant; not {min(unknown)[:80]!r}.")
    return list(dict.fromkeys(group for name in names for group in _GROUPS[name]))
