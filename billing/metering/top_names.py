"""Chooses the end users or tags that a report lists, without reading the usage of all of them."""

from sqlalchemy import ColumnElement, Double, func, select

from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.attribution import OTHERS, Kind
from saltgate.billing.metering.attribution_tables import (
    ANY_NAME,
    COUNTS_REQUESTS,
    attributed_spending,
    attributed_usage,
    name_counts,
)
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.repository import starting

_MOST_CANDIDATES = 25_000  # a query takes some 32,000 parameters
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
        candidates, threshold, has_all = set[str](), 0.0, True
        for month in months:
            own = matching(attributed_spending, tenant_id=query.tenant_id, kind=kind, month=month)
            spenders = select(_spending.name, _spending.weight).where(*own, _spending.name.not_in(unlisted))
            rows = (
                await tx.connection.execute(spenders.order_by(_spending.weight.desc()).limit(depth))
            ).all()
            candidates.update(row.name for row in rows)
            if len(rows) == depth:
                threshold, has_all = threshold + rows[-1].weight, False
        in_range = select(_usage.name, _WEIGHT).where(*where, _usage.name.in_(candidates))
        dearest = in_range.group_by(_usage.name).order_by(_WEIGHT.desc(), _usage.name).limit(count)
        best = (await tx.connection.execute(dearest)).all()
        if has_all or (len(best) == count and best[-1][1] >= threshold * _ROUNDING):
            return [name for name, _ in best]
        depth *= _DEEPER
    return None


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
