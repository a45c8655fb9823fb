"""Usage over time, read from the rollups."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from billing.amounts import Amount
from billing.metering import repository
from billing.metering.query import UsageQuery
from billing.metering.rollups import REQUEST_METER, round_down, round_up
from billing.metering.schemas import UsageReport, UsageRow, UsageTotals
from billing.prices.repository import get_prices
from billing.prices.schemas import Price
from billing.store.transaction import Transaction
from billing.tokens import Count, Tokens


@dataclass
class _Tally:
    requests: int = 0
    counts: list[Count] = field(default_factory=list)
    cost: Amount = field(default_factory=Amount)


async def usage_report(tx: Transaction, query: UsageQuery) -> UsageReport:
    start, end = query.start and round_down(query.start), query.end and round_up(query.end)
    sums = await repository.sum_rollups(
        tx, tenant_id=query.tenant_id, start=start, end=end, dimensions=query.group_by
    )
    prices = await get_prices(tx, {row[1] for row in sums})
    rows = await asyncio.to_thread(_rows, sums, prices, query)  # a year of them would stall streams
    return UsageReport(start, end, _totals(rows), rows)


def _rows(sums: Iterable[Sequence[Any]], prices: Mapping[str, Price], query: UsageQuery) -> list[UsageRow]:
    bucket_of = cache(partial(_bucket_start, query=query))
    quantities: Counter[tuple[Any, ...]] = Counter()
    for quarter, *line, quantity in sums:
        quantities[bucket_of(quarter), *line] += quantity

    tallies: dict[tuple[datetime, str, tuple[str, ...]], _Tally] = defaultdict(_Tally)
    for (bucket_start, price_id, meter, ttl, *group), quantity in quantities.items():
        price = prices[price_id]
        tally = tallies[bucket_start, price.currency, tuple(group)]
        if meter == REQUEST_METER:
            tally.requests += quantity
        else:
            tally.counts.append(count := Count(meter, ttl, quantity))
            tally.cost += price.per_million.cost(Tokens.total([count]))

    return [
        UsageRow(
            bucket_start.astimezone(query.timezone),
            tally.requests,
            Tokens.total(tally.counts),
            tally.cost,
            currency,
            **dict(zip(query.group_by, group, strict=True)),
        )
        for (bucket_start, currency, group), tally in sorted(tallies.items(), reverse=True)
    ]


def _bucket_start(quarter: datetime, query: UsageQuery) -> datetime:
    local = quarter.astimezone(query.timezone)
    if query.bucket == "hour":
        local = local.replace(minute=0)
    elif query.bucket in ("day", "month"):
        local = local.replace(day=1 if query.bucket == "month" else local.day, hour=0, minute=0, fold=0)
    # In UTC, because local times compare equal across the hour that clocks repeat.
    return local.astimezone(UTC)


def _totals(rows: list[UsageRow]) -> UsageTotals:
    costs: dict[str, Amount] = defaultdict(Amount)
    for row in rows:
        costs[row.currency] += row.cost
    return UsageTotals(
        requests=sum(row.requests for row in rows),
        tokens=Tokens.total(count for row in rows for count in row.tokens.counts()),
        cost=Amount.sum(costs.values()) if len(costs) <= 1 else None,
        cost_by_currency=dict(costs),
    )
