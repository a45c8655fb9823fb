"""What usage would have cost at the list price."""

from collections.abc import Iterable
from datetime import datetime

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import get_prices, prices_for
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.ttl import ttl_seconds


class ListRates:
    """Prices that were paid, by id, with the list prices to compare them with."""

    def __init__(self) -> None:
        self.paid: dict[str, Price] = {}
        self._listed: dict[str, Price] = {}
        self._book = PriceBook()

    async def load(self, tx: Transaction, price_ids: Iterable[str]) -> None:
        if unknown := set(price_ids) - self.paid.keys():
            self.paid |= await get_prices(tx, unknown)
            self._listed = {price.id: price for price in await prices_for(tx, None)}
            self._book = PriceBook(self._listed.values())

    def rate(self, price_id: str, tier: str, meter: str, ttl: str, start: datetime) -> Amount:
        """The list's rate for usage from `start` on, or the one that was paid if the list has none."""
        paid = self.paid[price_id]
        listed = self._list_price(paid, start)
        if listed and listed.tier_multipliers.of(tier) is not None:
            listed_ttl = ttl and listed.per_million.ttls().get(ttl_seconds(ttl, "ttl"), ttl)
            if (rate := listed.rates(tier).by_meter.get((meter, listed_ttl))) is not None:
                return rate
        return paid.rates(tier).rate(meter, ttl)

    def _list_price(self, paid: Price, start: datetime) -> Price | None:
        if paid.tenant_id:
            return self._book.latest(paid.model, paid.currency, None, max(start, paid.effective_from))
        return self._listed[paid.list_price_id or paid.id]
