from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from billing.amounts import Amount
from billing.metering.repository import sum_rollups
from billing.metering.rollups import REQUEST_METER
from billing.prices.repository import get_prices
from billing.prices.schemas import Price
from billing.store.transaction import Transaction
from billing.tokens import TokenClass


class Metered(NamedTuple):
    """The tokens of one class, at one price, from `start` on: for a quarter of an hour, as a rule."""

    start: datetime
    price: Price
    tier: str
    token_class: TokenClass
    ttl: str
    tokens: int

    @property
    def cost(self) -> Amount:
        return self.price.rates(self.tier).rate(self.token_class, self.ttl).per_million(self.tokens)


async def metered_by_tenant(
    tx: Transaction, start: datetime, end: datetime, tenant_id: str | None = None
) -> defaultdict[str, list[Metered]]:
    """Each is for the whole range."""
    sums = await sum_rollups(
        tx, tenant_id=tenant_id, start=start, end=end, dimensions=("tenant_id", "tier"), by_quarter=False
    )
    prices, usage = await get_prices(tx, {row[1] for row in sums}), defaultdict(list)
    for _, price_id, meter, ttl, owner_id, tier, tokens in sums:
        if meter != REQUEST_METER:
            usage[owner_id].append(Metered(start, prices[price_id], tier, meter, ttl, tokens))
    return usage
