"""Usage over time, read from the rollups."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from billing.amounts import Amount
from billing.metering import repository
from billing.metering.query import UsageQuery
from billing.metering.rollups import REQUEST_METER, round_down, round_up
from billing.metering.schemas import UsageReport, UsageRow, UsageTotals
from billing.prices.repository import get_price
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
    prices = {price_id: await get_price(tx, price_id) for price_id in {row["price_id"] for row in sums}}

    tallies: dict[tuple[datetime, str, tuple[str, ...]], _Tally] = defaultdict(_Tally)
    for row in sums:
        price = prices[row["price_id"]]
        group = tuple(row[name] for name in query.group_by)
        tally = tallies[_bucket_start(row["start"], query), price.currency, group]
        if row["meter"] == REQUEST_METER:
            tally.requests += row["quantity"]
        else:
            tally.counts.append(count := Count(row["meter"], row["ttl"], row["quantity"]))
            tally.cost += price.per_million.cost(Tokens.total([count]))

    rows = [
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
    return UsageReport(start, end, _totals(rows), rows)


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
        cost=sum(costs.values(), Amount()) if len(costs) <= 1 else None,
        cost_by_currency=dict(costs),
    )
