"""Sums of rollups together with their prices, which is what invoices and breakdowns of cost are made of."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.repository import (
    IS_PRICED,
    records_created_between,
    refuse_if_pruned,
    rollups_between,
    sum_rollups,
)
from saltgate.billing.metering.rollups import roll_up
from saltgate.billing.prices.repository import get_prices
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.usage import Usage


class MeteredUsage(NamedTuple):
    """The quantity of one meter at one price, from `start` on: for a quarter of an hour, as a rule.

    `owner_id` is the tenant or the key, if the rollups were summed by one.
    """

    start: datetime
    price: Price
    tier: str
    meter: str
    ttl: str
    quantity: int
    owner_id: str = ""

    @property
    def cost(self) -> Amount:
        return self.price.rates(self.tier).charge(self.meter, self.quantity, self.ttl)


async def with_prices(tx: Transaction, sums: Sequence[Sequence[Any]]) -> list[MeteredUsage]:
    """The rows of `sum_rollups`, each with its price in place of the price's id."""
    prices = await get_prices(tx, {row[1] for row in sums})
    return [MeteredUsage(start, prices[price_id], *rest) for start, price_id, *rest in sums]


async def metered_by(
    tx: Transaction,
    owner: Literal["tenant_id", "key_id"],
    start: datetime,
    end: datetime,
    tenant_id: str | None = None,
) -> defaultdict[str, list[MeteredUsage]]:
    """The priced usage of each tenant or key, summed over the whole range."""
    where = await rollups_between(tx, tenant_id, start, end)
    by_owner = defaultdict(list)
    for one in await with_prices(tx, await sum_rollups(tx, *where, IS_PRICED, by=[owner], as_one=start)):
        by_owner[one.owner_id].append(one)
    return by_owner


async def metered_in_buckets(
    tx: Transaction, tenant_id: str, start: datetime, end: datetime, width: timedelta
) -> list[MeteredUsage]:
    """A tenant's usage by key, in buckets of `width`, with the counts of requests, which have no `cost`.

    Buckets narrower than the rollups come from the records. `start` and `end` lie between buckets.
    """
    sums: Counter[tuple[Any, ...]] = Counter()
    if width < QUARTER_HOUR:
        async for records in records_created_between(tx, tenant_id, start, end):
            for one in roll_up(((record, 0) for record in records), width):
                sums[one.start, one.price_id, one.tier, one.meter, one.ttl, one.key_id] += one.quantity
        await refuse_if_pruned(tx, tenant_id, start, end, param="start_time", instead="ask for wider buckets")
    else:
        where = await rollups_between(tx, tenant_id, start, end)
        for quarter, *line, quantity, key_id in await sum_rollups(tx, *where, by=["key_id"]):
            sums[round_down(quarter, width), *line, key_id] += quantity
    return await with_prices(tx, [(*line, quantity, key_id) for (*line, key_id), quantity in sums.items()])


def total_usage(metered: Iterable[MeteredUsage]) -> Usage:
    return Usage.total(((one.meter, one.ttl), one.quantity) for one in metered)


def costs_by_quarter(metered: Iterable[MeteredUsage]) -> dict[datetime, Amount]:
    """The cost of each quarter of an hour, earliest first."""
    costs: dict[datetime, Amount] = defaultdict(Amount)
    for one in metered:
        costs[one.start] += one.cost
    return dict(sorted(costs.items()))


def cost_over_input(metered: Iterable[MeteredUsage], meter: str) -> Amount:
    """How much more the tokens of a cache meter cost than they would have as uncached input."""
    return Amount.sum(
        one.cost - one._replace(meter="uncached", ttl="").cost for one in metered if one.meter == meter
    )
