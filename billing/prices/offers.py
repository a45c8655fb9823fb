"""What a model can deliver. Whatever else its price lists is not on sale."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.prices.schemas import Price, Rates

ModelKind = Literal["generation", "embedding", "reranking"]

ScheduledTier = Literal["priority", "flex"]
"""Those that take the model's own scheduler. Batches are run by the gateway."""

SCHEDULED_TIERS: tuple[ScheduledTier, ...] = ("priority", "flex")


class ModelOffer(Struct, frozen=True):
    tiers: tuple[ScheduledTier, ...] = SCHEDULED_TIERS
    has_leases: bool = True
    generates: bool = True

    def for_kind(self, kind: ModelKind | None) -> "ModelOffer":
        return self if kind in (None, "generation") else replace(self, has_leases=False, generates=False)

    def part_of(self, price: Price) -> Price:
        """The price with only what is on sale."""
        off_sale = {tier: None for tier in SCHEDULED_TIERS if tier not in self.tiers}
        price = replace(price, tier_multipliers=replace(price.tier_multipliers, **off_sale))
        if self.has_leases:
            return price
        rates = (
            replace(price.per_million, cache_write={}) if self.generates else Rates(price.per_million.input)
        )
        return replace(price, per_million=rates, implicit_ttl=None)
