"""Checks the sums by end user and by tag against the records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from msgspec.structs import astuple

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import Calendar
from saltgate.billing.metering.attribution.rollups import AttributedRollup, roll_up_by_name
from saltgate.billing.metering.attribution.tables import ANY_NAME
from saltgate.billing.metering.schemas import UsageRecord

_NOUNS = {"end_user": "end user", "tag": "tag"}


class AttributionCheck:
    """Takes one tenant's records and sums in any order, and tells where they differ.

    Each figure is multiplied by the hash of its key, and added for one side and subtracted for the other. So
    a million end users take no memory, and no message names one. Usage from before the pruning's `horizon`
    has no records, and is checked only against the other sums.
    """

    def __init__(self, calendar: Calendar, horizon: datetime | None) -> None:
        self._calendar, self._horizon = calendar, horizon
        self._quantities: Counter[tuple[str, datetime]] = Counter()
        self._costs: dict[tuple[str, datetime], Amount] = defaultdict(Amount)
        self._monthly: dict[tuple[str, str], Amount] = defaultdict(Amount)

    def add_records(self, records: Iterable[UsageRecord]) -> None:
        for rollup in roll_up_by_name(one for one in records if one.is_attributed):
            self._compare(rollup, -1)

    def add_usage(self, rows: Iterable[Mapping[Any, Any]]) -> None:
        for row in rows:
            self._compare(rollup := AttributedRollup(**row), 1)
            if rollup.cost and rollup.name != ANY_NAME:
                month = self._calendar.month_of(rollup.start).name
                self._monthly[rollup.kind, month] += rollup.cost * Amount(hash(rollup.name))

    def add_spending(self, rows: Iterable[Mapping[Any, Any]]) -> None:
        for row in rows:
            self._monthly[row["kind"], row["month"]] -= row["spent"] * Amount(hash(row["name"]))

    def differences(self) -> Iterator[str]:
        for kind, start in sorted(self._costs):
            if self._quantities[kind, start] or self._costs[kind, start]:
                yield f"its usage by {_NOUNS[kind]} at {start.isoformat()} is not that of its records"
        for (kind, month), difference in sorted(self._monthly.items()):
            if difference:
                yield f"its spending by {_NOUNS[kind]} in {month} is not that of its usage"

    def _compare(self, rollup: AttributedRollup, sign: int) -> None:
        if not self._horizon or rollup.start >= self._horizon:
            factor = sign * hash(astuple(rollup)[:-2])
            self._quantities[rollup.kind, rollup.start] += factor * rollup.quantity
            self._costs[rollup.kind, rollup.start] += rollup.cost * Amount(factor)
