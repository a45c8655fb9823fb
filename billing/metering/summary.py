"""Usage by group over a whole range, and beside it that of the period before."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from msgspec import UNSET, Struct, UnsetType

from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_up
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.attribution.names import OTHERS
from saltgate.billing.metering.comparison import previous_period
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import usage_report
from saltgate.billing.metering.schemas import UsageReport, UsageRow, UsageTotals
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Units, Usage

_LONGEST_COMPARED = timedelta(days=3700)


class GroupSums(Struct, frozen=True):
    """What one group came to in one period. A request belongs to no class, so by class `requests` is 0."""

    requests: int
    tokens: Tokens
    cost: Amount
    units: Units = UNSET

    @classmethod
    def of(cls, parts: "Sequence[UsageRow | GroupSums]") -> Self:
        """The sum of parts that are in one currency."""
        usage = Usage.total(item for part in parts for item in part.usage.items())
        cost = Amount.sum(part.cost for part in parts)
        return cls(sum(part.requests for part in parts), usage.tokens, cost, usage.units)

    @property
    def usage(self) -> Usage:
        return Usage.of(self.tokens, self.units)


class UsageGroup(Struct, frozen=True, omit_defaults=True, rename={"meter": "class"}):
    """The usage of one group in one currency, with the fields that it was grouped by."""

    currency: str
    current: GroupSums
    previous: GroupSums | None = None
    tenant_id: str | None = None
    key_id: str | None = None
    model: str | None = None
    meter: str | None = None
    ttl: str | None = None
    end_user: str | UnsetType | None = UNSET
    tag: str | UnsetType | None = UNSET


class PreviousPeriod(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """The period before a summary's. It is cut off at the same point if that one is not over."""

    start: datetime
    end: datetime
    totals: UsageTotals


class UsageSummary(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """Usage by group, the dearest of each currency first. Compared, it has the groups of both periods.

    End users and tags are those of this period, with `has_more` and `next_after` as in a report.
    """

    start: datetime | None
    end: datetime | None
    totals: UsageTotals
    previous: PreviousPeriod | None
    data: list[UsageGroup]
    has_more: bool | UnsetType = UNSET
    next_after: str | UnsetType = UNSET


class _Key(NamedTuple):
    currency: str
    tenant_id: str | None
    key_id: str | None
    model: str | None
    meter: str | None
    ttl: str | None
    end_user: str | UnsetType | None
    tag: str | UnsetType | None


async def usage_summary(tx: Transaction, query: UsageQuery, *, compare: bool = False) -> UsageSummary:
    if compare and query.start:
        query = replace(query, end=query.end or max(query.start, round_up(tx.now)))
    report = await usage_report(tx, replace(query, bucket="month"))
    return await summarize(tx, query, report, compare=compare)


async def summarize(
    tx: Transaction, query: UsageQuery, report: UsageReport, *, compare: bool = False
) -> UsageSummary:
    """The summary of `query`, for a caller that has its `report` already."""
    previous, before = await _previous(tx, query, report) if compare else (None, [])
    current, earlier = _by_group(report.data), _by_group(before)
    groups = []
    for key in sorted({*current, *earlier}, key=str):
        then = GroupSums.of(earlier[key]) if compare else None
        groups.append(UsageGroup(current=GroupSums.of(current[key]), previous=then, **key._asdict()))
    sizes = Counter(group.currency for group in groups)
    groups.sort(key=lambda group: (-sizes[group.currency], group.currency, -group.current.cost))
    return UsageSummary(
        report.start, report.end, report.totals, previous, groups, report.has_more, report.next_after
    )


async def _previous(
    tx: Transaction, query: UsageQuery, report: UsageReport
) -> tuple[PreviousPeriod, list[UsageRow]]:
    if not (report.start and report.end) or report.end - report.start > _LONGEST_COMPARED:
        problem = f"is required to compare, and at most {_LONGEST_COMPARED.days:,} days before 'to'."
        raise InvalidInputError.of("from", problem)
    start, end = previous_period(report.start, report.end, tx.now, query.timezone, await get_calendar(tx))
    names = {row.end_user or row.tag for row in report.data if row.end_user != OTHERS}
    earlier = replace(query, start=start, end=end, bucket="month")
    before = await usage_report(tx, earlier, [name for name in names if name])
    return PreviousPeriod(start, end, before.totals), before.data


def _by_group(rows: list[UsageRow]) -> defaultdict[_Key, list[UsageRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[_Key(*(getattr(row, name) for name in _Key._fields))].append(row)
    return groups
