from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.prices.meters import METERS, MeterKey

Tier = Literal["reserved", "priority", "default", "flex", "batch"]

_MOST = Amount(100)
_PLACES = 4  # so that the cost of a token still fits the admission store's digits


class TierMultipliers(Struct, frozen=True, forbid_unknown_fields=True):
    """What a tier costs beside the default one. Null takes it off sale."""

    priority: Amount | None = field(default_factory=lambda: Amount(2))
    flex: Amount | None = field(default_factory=lambda: Amount("0.5"))
    batch: Amount | None = field(default_factory=lambda: Amount("0.5"))

    def of(self, tier: str) -> Amount | None:
        """The tier's multiplier, or `None` if it is off sale."""
        if tier in ("default", "reserved"):
            return Amount(int(tier == "default"))  # a reservation's fee pays for its tokens
        multiplier: Amount | None = getattr(self, tier)
        return multiplier

    def applied(self, tier: str, rates: Mapping[MeterKey, Amount]) -> dict[MeterKey, Amount]:
        """The default tier's `rates` as they are in another tier that is on sale."""
        multiplier, in_tier = self.of(tier), {}
        assert multiplier is not None
        for key, rate in rates.items():
            meter = METERS[key[0]]
            may_fall = meter.is_reservable if tier == "reserved" else meter.is_discountable
            in_tier[key] = rate * (multiplier if may_fall else max(multiplier, Amount(1)))
        return in_tier


def checked_multipliers(multipliers: TierMultipliers) -> TierMultipliers:
    for tier, multiplier in asdict(multipliers).items():
        if multiplier and (multiplier > _MOST or len(str(multiplier).partition(".")[2]) > _PLACES):
            param = f"tier_multipliers.{tier}"
            raise InvalidInputError.of(param, f"may be at most {_MOST}, with {_PLACES} decimals.")
    return multipliers
