"""The meters: everything that usage is counted in and that a price can have a rate for.

A new one is one entry in `METERS`. Prices, records, rollups, invoices, exports and the console follow.
Stored data refers to a meter by name, so one that has been used keeps its name, `unit` and `per` for good.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from saltgate.billing.core.amounts import Amount

TokenClass = Literal["uncached", "cache_read", "cache_write", "output"]
"""The meters that the API shows under `tokens` and `per_million`. Others are in `units` and `unit_rates`."""

TOKEN_CLASSES: tuple[TokenClass, ...] = get_args(TokenClass)

MeterKey = tuple[str, str]
"""A meter's name and a TTL, which is empty except for cache writes."""


@dataclass(frozen=True)
class Meter:
    """One thing that is counted and sold. Its `label` names it on invoices, and its `unit` is a plural."""

    label: str
    unit: str = "tokens"
    per: Literal[1, 1000, 1_000_000] = 1_000_000  # how many units a rate is for
    is_discountable: bool = True  # whether a tier's multiplier below 1 applies
    is_reservable: bool = False  # whether a reservation's fee pays for it

    def cost(self, rate: Amount, quantity: int) -> Amount:
        return rate.per_million(quantity * (1_000_000 // self.per))

    @property
    def per_text(self) -> str:
        """What follows a rate, as in "2.50 a million"."""
        return {1: "each", 1000: "a thousand", 1_000_000: "a million"}[self.per]


# In the order of an invoice's lines.
METERS = {
    "uncached": Meter("input", is_reservable=True),
    "cache_read": Meter("cache read", is_reservable=True),
    # A write buys retention, which costs the operator the same in every tier.
    "cache_write": Meter("cache write", is_discountable=False),
    "output": Meter("output", is_reservable=True),
}


def unit_meters() -> dict[str, Meter]:
    """The meters other than the token classes, by name."""
    return {name: meter for name, meter in METERS.items() if name not in TOKEN_CLASSES}


def label_of(meter: str, ttl: str | None = None) -> str:
    """A meter's label with its TTL, such as "cache write 5m"."""
    return f"{METERS[meter].label} {ttl or ''}".strip()
