"""What usage would have cost without the tenant's discount."""

from collections.abc import Iterable

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.repository import get_prices
from saltgate.billing.prices.schemas import Price


class ListRates:
    """Prices that were paid, by id, with the list prices that their discounts came off."""

    def __init__(self) -> None:
        self.paid: dict[str, Price] = {}
        self._listed: dict[str, Price] = {}

    async def load(self, tx: Transaction, price_ids: Iterable[str]) -> None:
        new = await get_prices(tx, set(price_ids) - self.paid.keys())
        self.paid |= new
        self._listed |= await get_prices(tx, (one.list_price_id for one in new.values() if one.list_price_id))

    def rate(self, price_id: str, tier: str, meter: str, ttl: str) -> Amount:
        """A tenant's own price is tied to no list price, so it counts as its own."""
        paid = self.paid[price_id]
        return (self._listed[paid.list_price_id] if paid.list_price_id else paid).rates(tier).rate(meter, ttl)
