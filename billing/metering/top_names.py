"""Chooses the end users or tags that a report lists, without reading the usage of all of them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Double, func, select

from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.attribution.names import OTHERS, Kind
from saltgate.billing.metering.attribution.tables import (
    ANY_NAME,
    COUNTS_REQUESTS,
    attributed_spending,
    attributed_usage,
    name_counts,
)
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.repository import starting
from saltgate.billing.metering.rollups import REQUEST_METER

_MOST_CANDIDATES = 25_000
_DEEPER = 8
_ROUNDING = 1 - 1e-9  # the weights are floats, and equal costs must count as equal

_usage, _spending = attributed_usage.c, attributed_spending.c
_WEIGHT = func.sum(_usage.cost.cast(Double))


def usage_of_kind(query: UsageQuery, kind: Kind) -> list[ColumnElement[bool]]:
    """The conditions for a query's rows of `attributed_usage`, but for their names and times."""
    # All tenants are named too, so that the primary key can be searched.
    whose = (
        _usage.tenant_id == query.tenant_id if query.tenant_id else _usage.tenant_id.in_(select(tenants.c.id))
    )
    return [whose, *matching(attributed_usage, kind=kind, key_id=query.key_id, model=query.model)]


async def listed_names(tx: Transaction, query: UsageQuery, kind: Kind) -> list[str]:
    """The `top` dearest names, or the next in the order of names; and one more if there are more."""
    where = usage_of_kind(query, kind) + starting(attributed_usage, query.start, query.end)
    unlisted = [ANY_NAME, OTHERS] if kind == "end_user" else [ANY_NAME]
    count, names = query.top + 1, select(_usage.name).where(*where, _usage.name.not_in(unlisted))
    if query.after is not None:
        following = names.where(_usage.name > query.after).distinct().order_by(_usage.name)
        return list(await tx.connection.scalars(following.limit(count)))
    if query.tenant_id and (found := await _among_top_spenders(tx, query, kind, where, unlisted)) is not None:
        return found
    dearest = names.where(COUNTS_REQUESTS).group_by(_usage.name).order_by(_WEIGHT.desc(), _usage.name)
    return list(await tx.connection.scalars(dearest.limit(count)))


async def _among_top_spenders(
    tx: Transaction, query: UsageQuery, kind: Kind, where: list[ColumnElement[bool]], unlisted: list[str]
) -> list[str] | None:
    """Look only at the top spenders of the months that the range touches, or return `None` if that fails.

    Nobody spent more in the range than in those months. So once enough candidates have spent as much as the
    last one of each month together, no other name can be dearer: this is Fagin's threshold algorithm.
    """
    months, count = await _months(tx, query, kind), query.top + 1
    depth = count
    while depth * len(months) <= _MOST_CANDIDATES:
        in_range: dict[str, float] = {}
        threshold, has_all = 0.0, True
        for month in months:
            own = matching(attributed_spending, tenant_id=query.tenant_id, kind=kind, month=month)
            rows = await _top_spenders(tx, [*own, _spending.name.not_in(unlisted)], depth, where)
            in_range |= {name: spent for name, _, spent in rows if spent is not None}
            if len(rows) == depth:
                threshold, has_all = threshold + min(weight for _, weight, _ in rows), False
        best = sorted(in_range, key=lambda name: (-in_range[name], name))[:count]
        if has_all or (len(best) == count and in_range[best[-1]] >= threshold * _ROUNDING):
            return best
        depth *= _DEEPER
    return None


async def _top_spenders(
    tx: Transaction, of_month: list[ColumnElement[bool]], count: int, in_range: list[ColumnElement[bool]]
) -> Sequence[Sequence[Any]]:
    """Rows of a name, what it spent in the month, and what in the range, which is NULL without usage."""
    spenders = select(_spending.name, _spending.weight).where(*of_month).order_by(_spending.weight.desc())
    top = spenders.limit(count).subquery()
    # A subquery for each name, since for a join the planner may choose to read the whole table.
    spent = select(_WEIGHT).where(*in_range, _usage.name == top.c.name, _usage.meter == REQUEST_METER)
    return (await tx.connection.execute(select(top, spent.scalar_subquery()))).all()


async def _months(tx: Transaction, query: UsageQuery, kind: Kind) -> list[str]:
    """The months in which the query's range has usage of this kind."""
    calendar, months = await get_calendar(tx), []
    counted = select(name_counts.c.month).where(*matching(name_counts, tenant_id=query.tenant_id, kind=kind))
    any_usage = select(_usage.start).where(*usage_of_kind(query, kind), _usage.name == ANY_NAME).limit(1)
    for month in map(calendar.month_named, await tx.connection.scalars(counted)):
        start, end = max(month.start, query.start or month.start), min(month.end, query.end or month.end)
        if start < end and await tx.connection.scalar(
            any_usage.where(*starting(attributed_usage, start, end))
        ):
            months.append(month.name)
    return months
