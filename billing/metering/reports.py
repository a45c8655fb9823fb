"""Usage over time, read from the rollups."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from itertools import pairwise
from typing import Any

from billing.amounts import Amount
from billing.metering import repository
from billing.metering.query import UsageQuery
from billing.metering.rollups import REQUEST_METER, WIDTH, round_down, round_up
from billing.metering.schemas import UsageReport, UsageRow, UsageTotals
from billing.prices.repository import get_prices
from billing.prices.schemas import Price
from billing.store.transaction import Transaction
from billing.tokens import Count, Tokens

_LONG_RANGE = timedelta(days=400)


@dataclass
class _Tally:
    requests: int = 0
    counts: list[Count] = field(default_factory=list)
    cost: Amount = field(default_factory=Amount)


async def usage_report(tx: Transaction, query: UsageQuery) -> UsageReport:
    start, end = query.start and round_down(query.start), query.end and round_up(query.end)
    sum_rollups = partial(
        repository.sum_rollups, tx, tenant_id=query.tenant_id, dimensions=("tier", *query.group_by)
    )
    if start and end and query.group_by and query.bucket in ("day", "month") and end - start <= _LONG_RANGE:
        # A query for each bucket, so that the database adds up the quarters of all those groups.
        edges = pairwise([start, *bucket_starts(start, end, query)[1:], end])
        sums = [
            row for low, high in edges for row in await sum_rollups(start=low, end=high, by_quarter=False)
        ]
    else:
        sums = list(await sum_rollups(start=start, end=end))
    prices = await get_prices(tx, {row[1] for row in sums})
    rows = await asyncio.to_thread(_rows, sums, prices, query)  # a year of them would stall streams
    return UsageReport(
        start, end, totals_of(rows), [row for row in rows if row.token_class or not query.by_class]
    )


def bucket_starts(start: datetime, end: datetime, query: UsageQuery) -> list[datetime]:
    """Of all the buckets that the range touches, earliest first."""
    quarters = (start + index * WIDTH for index in range((end - start) // WIDTH))
    return list(dict.fromkeys(bucket_start(quarter, query) for quarter in quarters))


def _rows(sums: Iterable[Sequence[Any]], prices: Mapping[str, Price], query: UsageQuery) -> list[UsageRow]:
    bucket_of = cache(partial(bucket_start, query=query))
    quantities: Counter[tuple[Any, ...]] = Counter()
    for quarter, *line, quantity in sums:
        quantities[bucket_of(quarter), *line] += quantity

    tallies: dict[tuple[datetime, str, tuple[Any, ...]], _Tally] = defaultdict(_Tally)
    for (bucket, price_id, meter, ttl, tier, *group), quantity in quantities.items():
        price = prices[price_id]
        if query.by_class and meter != REQUEST_METER:
            group += [meter, ttl] if ttl else [meter]
        tally = tallies[bucket, price.currency, tuple(group)]
        if meter == REQUEST_METER:
            tally.requests += quantity
        else:
            tally.counts.append(count := Count(meter, ttl, quantity))
            tally.cost += price.rates(tier).cost(Tokens.total([count]))

    return [
        UsageRow(
            bucket.astimezone(query.timezone),
            tally.requests,
            Tokens.total(tally.counts),
            tally.cost,
            currency,
            **dict(zip((*query.group_by, "token_class", "ttl"), group, strict=False)),
        )
        for (bucket, currency, group), tally in sorted(tallies.items(), reverse=True)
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
    return UsageTotals(
        requests=sum(row.requests for row in rows),
        tokens=Tokens.total(count for row in rows for count in row.tokens.counts()),
        cost=Amount.sum(costs.values()) if len(costs) <= 1 else None,
        cost_by_currency=dict(costs),
    )
