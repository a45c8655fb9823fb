"""Usage over time, read from the rollups."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

from msgspec import UNSET, structs
from sqlalchemy import ColumnElement, Table, select

from saltgate.billing.accounts.repository import get_key, get_tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, round_down, round_up
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.attribution.names import OTHERS, Kind
from saltgate.billing.metering.attribution.tables import ANY_NAME, attributed_usage
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.repository import rollups_between, starting, sum_rollups
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.metering.schemas import UsageReport, UsageRow, UsageTotals
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.metering.top_names import listed_names, usage_of_kind
from saltgate.billing.prices.repository import get_prices
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.usage import Usage

_LONG_RANGE = timedelta(days=400)
_QUANTITY = 5  # its place in a row of `sum_rollups`


@dataclass
class _RowSums:
    requests: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Amount = field(default_factory=Amount)


async def usage_report(tx: Transaction, query: UsageQuery, names: Sequence[str] | None = None) -> UsageReport:
    """By end user or tag it needs a snapshot, and lists `names` if they are given."""
    query = replace(
        query, start=query.start and round_down(query.start), end=query.end and round_up(query.end)
    )
    if query.tenant_id:
        await get_tenant(tx, query.tenant_id)
    if query.key_id:
        await get_key(tx, query.key_id, tenant_id=query.tenant_id)
    by = [name for name in query.group_by if name != query.grouped_kind]
    sums = await _sums(tx, query, by, *_chosen(query))
    prices = await get_prices(tx, {row[1] for row in sums})
    rows = await asyncio.to_thread(_rows, sums, prices, query, by)  # a year of them would stall streams
    report = UsageReport(query.start, query.end, totals_of(rows), rows)
    if kind := query.grouped_kind:
        names = await listed_names(tx, query, kind) if names is None else names
        named = await _by_name(tx, query, kind, by, sums, names[: query.top])
        rows = await asyncio.to_thread(_rows, named, prices, query, [*by, kind])
        has_more = len(names) > query.top
        next_after = names[query.top - 1] if has_more and query.after is not None else UNSET
        report = structs.replace(report, has_more=has_more, next_after=next_after)
    return structs.replace(report, data=[row for row in rows if row.meter or not query.by_class])


def _chosen(query: UsageQuery) -> tuple[Table, list[ColumnElement[bool]]]:
    """The table that has the query's usage, and the conditions for it but those of time."""
    if name := query.end_user or query.tag:
        of_kind = usage_of_kind(query, "end_user" if query.end_user else "tag")
        return attributed_usage, [*of_kind, attributed_usage.c.name == name]
    chosen = matching(usage_rollups, tenant_id=query.tenant_id, key_id=query.key_id, model=query.model)
    return usage_rollups, chosen


async def _sums(
    tx: Transaction, query: UsageQuery, by: Sequence[str], table: Table, where: list[ColumnElement[bool]]
) -> list[Sequence[Any]]:
    start, end, sums = query.start, query.end, list[Sequence[Any]]()
    if start and end and query.group_by and query.bucket in ("day", "month") and end - start <= _LONG_RANGE:
        # A query for each bucket, so that the database adds up the quarters of all those groups.
        for low, high in pairwise([start, *bucket_starts(start, end, query)[1:], end]):
            sums += await sum_rollups(tx, *where, *starting(table, low, high), by=by, as_one=low, table=table)
        return sums
    return list(await sum_rollups(tx, *where, *starting(table, start, end), by=by, table=table))


async def _by_name(
    tx: Transaction,
    query: UsageQuery,
    kind: Kind,
    by: Sequence[str],
    whole: Sequence[Sequence[Any]],
    names: Sequence[str],
) -> list[Sequence[Any]]:
    """The `whole` sums split by one more column: the listed names, and by subtraction, the rest."""
    if name := query.end_user or query.tag:
        return [(*row, name) for row in whole]
    where = [*usage_of_kind(query, kind), attributed_usage.c.name.in_([ANY_NAME, *names])]
    sums: Counter[tuple[Any, ...]] = Counter()
    for *line, quantity in map(_quantity_last, whole):
        sums[*line, None] += quantity
    named = await _sums(tx, query, [*by, "name"], attributed_usage, where)
    for *line, name, quantity in map(_quantity_last, named):
        if name == ANY_NAME:
            sums[*line, None] -= quantity
        else:
            sums[*line, name] += quantity
        if kind == "end_user":  # tags overlap, so no subtraction gives those that are not listed
            sums[*line, OTHERS] += quantity if name == ANY_NAME else -quantity
    return [(*key[:_QUANTITY], quantity, *key[_QUANTITY:]) for key, quantity in sums.items() if quantity]


def _quantity_last(row: Sequence[Any]) -> tuple[Any, ...]:
    return *row[:_QUANTITY], *row[_QUANTITY + 1 :], row[_QUANTITY]


async def models_used(tx: Transaction, query: UsageQuery) -> list[str]:
    """The models that the query's tenant used in its range, whatever its other filters."""
    where = await rollups_between(tx, query.tenant_id, query.start, query.end)
    return sorted(await tx.connection.scalars(select(usage_rollups.c.model).where(*where).distinct()))


def bucket_starts(start: datetime, end: datetime, query: UsageQuery) -> Sequence[datetime]:
    """The starts of all the buckets that the range touches, earliest first."""
    return _bucket_starts(start, end, UsageQuery(bucket=query.bucket, timezone=query.timezone))


@lru_cache(8)  # a page asks again for each of its reports and charts
def _bucket_starts(start: datetime, end: datetime, query: UsageQuery) -> Sequence[datetime]:
    quarters = (start + index * QUARTER_HOUR for index in range((end - start) // QUARTER_HOUR))
    return tuple(dict.fromkeys(bucket_start(quarter, query) for quarter in quarters))


def _rows(
    sums: Iterable[Sequence[Any]], prices: Mapping[str, Price], query: UsageQuery, by: Sequence[str]
) -> list[UsageRow]:
    bucket_of = cache(partial(bucket_start, query=query))
    rows: dict[tuple[datetime, str, tuple[Any, ...]], _RowSums] = defaultdict(_RowSums)
    for quarter, price_id, tier, meter, ttl, quantity, *group in sums:
        price = prices[price_id]
        if query.by_class and meter != REQUEST_METER:
            group += [meter, ttl] if ttl else [meter]
        row = rows[bucket_of(quarter), price.currency, tuple(group)]
        if meter == REQUEST_METER:
            row.requests += quantity
        else:
            row.usage[meter, ttl] += quantity
            row.cost += price.rates(tier).charge(meter, quantity, ttl)

    return [
        UsageRow(
            bucket.astimezone(query.timezone),
            row.requests,
            row.usage.tokens,
            row.cost,
            currency,
            units=row.usage.units,
            **dict(zip((*by, "meter", "ttl"), group, strict=False)),
        )
        for (bucket, currency, group), row in sorted(rows.items(), key=_order, reverse=True)
    ]


def _order(item: tuple[tuple[datetime, str, tuple[Any, ...]], _RowSums]) -> tuple[object, ...]:
    bucket, currency, group = item[0]
    return bucket, currency, [name or "" for name in group]


def bucket_start(quarter: datetime, query: UsageQuery) -> datetime:
    local = quarter.astimezone(query.timezone)
    if query.bucket == "hour":
        local = local.replace(minute=0)
    elif query.bucket in ("day", "month"):
        local = local.replace(day=1 if query.bucket == "month" else local.day, hour=0, minute=0, fold=0)
    # In UTC, because local times compare equal across the hour that clocks repeat.
    return local.astimezone(UTC)


def totals_of(rows: Sequence[UsageRow]) -> UsageTotals:
    costs: dict[str, Amount] = defaultdict(Amount)
    for row in rows:
        costs[row.currency] += row.cost
    usage = Usage.total(item for row in rows for item in row.usage.items())
    return UsageTotals(
        requests=sum(row.requests for row in rows),
        tokens=usage.tokens,
        cost=Amount.sum(costs.values()) if len(costs) <= 1 else None,
        cost_by_currency=dict(costs),
        units=usage.units,
    )
