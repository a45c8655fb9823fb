"""Revenue and cost for each model, member and tenant, from the rollups. Every report is a sum of these."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, func, select, tuple_

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.hourly import COMPUTED, share_hours
from saltgate.billing.costs.query import MarginQuery
from saltgate.billing.costs.schemas import Cost
from saltgate.billing.metering.repository import IS_PRICED, rollups_between, sum_rollups
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.prices.meters import TOKEN_CLASSES
from saltgate.billing.prices.repository import get_prices
from saltgate.billing.prices.schemas import Price

_rollups = usage_rollups.c


class Line(NamedTuple):
    """Some revenue or cost. Idle time has no tenant, and an unknown cost no `cost_currency`."""

    model: str
    member: str | None
    tenant_id: str | None
    currency: str
    cost_currency: str | None
    tokens: int = 0
    revenue: Amount = Amount()
    cost: Amount = Amount()
    idle_hours: Amount = Amount()


async def margin_lines(tx: Transaction, query: MarginQuery, costs: Sequence[Cost]) -> list[Line]:
    """The lines of all tenants, since each one's share of an hour depends on the others."""
    start, end = query.span(tx.now)
    costs = [one for one in costs if (at := max(start, one.effective_from)) < end and one.covers(at)]
    bounds = {at for one in costs for at in (one.effective_from, one.ends_at) if at and start < at < end}
    lines: list[Line] = []
    # No cost changes within one of these spans, so the database can add up its quarters.
    for low, high in pairwise([start, *sorted(bounds), end]):
        where = [*await rollups_between(tx, None, low, high), *matching(usage_rollups, model=query.model)]
        sums = await sum_rollups(tx, *where, IS_PRICED, by=["model", "member", "tenant_id"], as_one=low)
        prices = await get_prices(tx, {row[1] for row in sums})
        in_force = {(one.model, one.member): one for one in costs if one.covers(low)}
        lines += await asyncio.to_thread(list, _usage_lines(sums, prices, in_force, query.exchange))
    if hourly := [one for one in costs if one.per_hour is not None]:
        computed = await _computed_tokens(tx, hourly, start, end)
        billed_in = await tx.connection.execute(select(tenants.c.id, tenants.c.currency))
        currencies = {tenant_id: query.exchange.of(currency)[0] for tenant_id, currency in billed_in}
        lines += await asyncio.to_thread(list, _hourly_lines(hourly, computed, currencies, start, end))
    return lines


def _usage_lines(
    sums: Sequence[Sequence[Any]],
    prices: dict[str, Price],
    in_force: dict[tuple[str, str], Cost],
    exchange: Exchange,
) -> Iterator[Line]:
    for _, price_id, tier, meter, ttl, quantity, model, member, tenant_id in sums:
        price, cost = prices[price_id], in_force.get((model, member))
        currency, factor = exchange.of(price.currency)
        # The hours are lines of their own.
        rate = cost and (cost.per_million.rate(meter, tier) if cost.per_million else Amount())
        yield Line(
            model,
            member or None,
            tenant_id,
            currency,
            cost_currency=cost.currency if cost and rate is not None else None,
            tokens=quantity if meter in TOKEN_CLASSES else 0,
            revenue=price.rates(tier).charge(meter, quantity, ttl) * factor,
            cost=(rate or Amount()).per_million(quantity),
        )


async def _computed_tokens(
    tx: Transaction, hourly: Sequence[Cost], start: datetime, end: datetime
) -> Sequence[Sequence[Any]]:
    key = _rollups["model", "member", "start", "tenant_id"]
    theirs = tuple_(_rollups.model, _rollups.member).in_({(one.model, one.member) for one in hourly})
    query = select(*key, func.sum(_rollups.quantity).cast(BigInteger)).group_by(*key)
    where = await rollups_between(tx, None, start, end)
    return (await tx.connection.execute(query.where(*where, theirs, _rollups.meter.in_(COMPUTED)))).all()


def _hourly_lines(
    hourly: Sequence[Cost],
    computed: Sequence[Sequence[Any]],
    currencies: dict[str, str],
    start: datetime,
    end: datetime,
) -> Iterator[Line]:
    by_member: dict[tuple[str, str], dict[datetime, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for model, member, quarter, tenant_id, tokens in computed:
        by_member[model, member][quarter][tenant_id] = tokens
    for cost in hourly:
        assert cost.per_hour is not None
        low, high = max(start, cost.effective_from), min(end, cost.ends_at or end)
        shares, idle_hours = share_hours(cost.per_hour, low, high, by_member[cost.model, cost.member])
        for tenant_id, share in shares.items():
            yield Line(cost.model, cost.member, tenant_id, currencies[tenant_id], cost.currency, cost=share)
        if idle_hours:
            idle = Line(cost.model, cost.member, None, cost.currency, cost.currency)
            yield idle._replace(cost=cost.per_hour * idle_hours, idle_hours=idle_hours)
