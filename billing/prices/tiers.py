from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict

from billing.amounts import Amount
from billing.errors import InvalidInputError

Tier = Literal["reserved", "priority", "default", "flex", "batch"]

_MOST = Amount(100)
_PLACES = 4  # so that the cost of a token still fits the admission store's digits


class TierMultipliers(Struct, frozen=True, forbid_unknown_fields=True):
    """What a tier costs beside the default one. Null takes it off sale."""

    priority: Amount | None = field(default_factory=lambda: Amount(2))
    flex: Amount | None = field(default_factory=lambda: Amount("0.5"))
    batch: Amount | None = field(default_factory=lambda: Amount("0.5"))

    def of(self, tier: str) -> Amount | None:
        if tier in ("default", "reserved"):
            return Amount(int(tier == "default"))  # a reservation's fee pays for its tokens
        multiplier: Amount | None = getattr(self, tier)
        return multiplier


def checked_multipliers(multipliers: TierMultipliers) -> TierMultipliers:
    for tier, multiplier in asdict(multipliers).items():
        if multiplier and (multiplier > _MOST or len(str(multiplier).partition(".")[2]) > _PLACES):
            param = f"tier_multipliers.{tier}"
            raise InvalidInputError(
                f"'{param}' may be at most {_MOST}, with {_PLACES} decimals.", param=param
            )
    return multipliers
