from collections.abc import Mapping

from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.meters import METERS, MeterKey
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage


class RateCard:
    """The rate of each meter that a price sells, in one tier. Asking about any other raises `KeyError`."""

    def __init__(self, rates: Mapping[MeterKey, Amount]) -> None:
        self.by_meter = rates
        self._per_unit = {key: METERS[key[0]].cost(rate, 1) for key, rate in rates.items()}

    def rate(self, meter: str, ttl: str = "") -> Amount:
        """What the meter's `per` units cost."""
        return self.by_meter[meter, ttl]

    def charge(self, meter: str, quantity: int, ttl: str = "") -> Amount:
        """What a quantity of one meter costs."""
        return Amount.sum_of_products([(self._per_unit[meter, ttl], quantity)])

    def cost(self, usage: Usage) -> Amount:
        """The sum of the charges for all meters of `usage`."""
        return Amount.sum_of_products([(self._per_unit[key], used) for key, used in usage.items() if used])

    def most_for(self, prompt: Tokens) -> Amount:
        """The most that a prompt can cost. `prompt` is its split if nothing is read from the cache."""
        unmarked = max(self._per_unit["uncached", ""], self._per_unit["cache_read", ""])
        dearest = [(unmarked, prompt.uncached)]
        for ttl, marked in prompt.cache_write.items():
            dearest.append((max(unmarked, self._per_unit["cache_write", ttl]), marked))
        return Amount.sum_of_products(dearest)
