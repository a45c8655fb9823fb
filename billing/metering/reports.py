"""Usage over time, read from the rollups."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

from sqlalchemy import select

from saltgate.billing.accounts.repository import get_key
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, round_down, round_up
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.repository import rollups_between, sum_rollups
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.metering.schemas import UsageReport, UsageRow, UsageTotals
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.prices.repository import get_prices
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.usage import Usage

_LONG_RANGE = timedelta(days=400)


@dataclass
class _RowSums:
    requests: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Amount = field(default_factory=Amount)


async def usage_report(tx: Transaction, query: UsageQuery) -> UsageReport:
    start, end = query.start and round_down(query.start), query.end and round_up(query.end)
    if query.key_id:
        await get_key(tx, query.key_id, tenant_id=query.tenant_id)
    chosen = matching(usage_rollups, key_id=query.key_id, model=query.model)
    sums: list[Sequence[Any]] = []
    if start and end and query.group_by and query.bucket in ("day", "month") and end - start <= _LONG_RANGE:
        # A query for each bucket, so that the database adds up the quarters of all those groups.
        for low, high in pairwise([start, *bucket_starts(start, end, query)[1:], end]):
            in_bucket = await rollups_between(tx, query.tenant_id, low, high)
            sums += await sum_rollups(tx, *in_bucket, *chosen, by=query.group_by, as_one=low)
    else:
        where = await rollups_between(tx, query.tenant_id, start, end)
        sums += await sum_rollups(tx, *where, *chosen, by=query.group_by)
    prices = await get_prices(tx, {row[1] for row in sums})
    rows = await asyncio.to_thread(_rows, sums, prices, query)  # a year of them would stall streams
    return UsageReport(start, end, totals_of(rows), [row for row in rows if row.meter or not query.by_class])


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


def _rows(sums: Iterable[Sequence[Any]], prices: Mapping[str, Price], query: UsageQuery) -> list[UsageRow]:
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
            **dict(zip((*query.group_by, "meter", "ttl"), group, strict=False)),
        )
        for (bucket, currency, group), row in sorted(rows.items(), reverse=True)
    ]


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
