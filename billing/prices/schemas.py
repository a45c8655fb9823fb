from datetime import datetime
from functools import cached_property
from typing import Annotated, get_args

from msgspec import UNSET, Meta, Struct, UnsetType, field

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import Instant, Label
from saltgate.billing.prices.meters import MeterKey
from saltgate.billing.prices.rate_card import RateCard
from saltgate.billing.prices.tiers import Tier, TierMultipliers
from saltgate.billing.prices.ttl import ttl_seconds

DEFAULT_IMPLICIT_TTL = "30m"

UnitRates = dict[str, Amount] | UnsetType
"""Rates by meter, of those that are no token class. With none, JSON leaves the field out."""


class Rates(Struct, frozen=True, forbid_unknown_fields=True):
    """What a million tokens of each class cost. `cache_write` is by TTL, such as "5m" or "1h".

    An embedding or reranking model uses only `input`, and needs no other.
    """

    input: Amount
    output: Amount | None = None
    cache_read: Amount | None = None
    cache_write: dict[str, Amount] = {}

    def by_meter(self) -> dict[MeterKey, Amount]:
        """A read without a rate costs as input. No output is made at a price that has no rate for it."""
        read = self.input if self.cache_read is None else self.cache_read
        without_ttl = {"uncached": self.input, "cache_read": read, "output": self.output or Amount()}
        rates = {(meter, ""): rate for meter, rate in without_ttl.items()}
        return rates | {("cache_write", ttl): rate for ttl, rate in self.cache_write.items()}

    def ttls(self) -> dict[int, str]:
        """The TTLs on sale, by their seconds, shortest first."""
        return dict(sorted((ttl_seconds(ttl, "cache_write"), ttl) for ttl in self.cache_write))


class NewPrice(Struct, frozen=True, forbid_unknown_fields=True):
    """A price to set. Without `tenant_id` it is the list price. `currency` is the tenant's, or USD."""

    model: Label
    per_million: Rates
    tenant_id: str | None = None
    currency: str | None = None
    effective_from: Instant | None = None
    min_cache_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 1024
    implicit_ttl: str | None = DEFAULT_IMPLICIT_TTL
    tier_multipliers: TierMultipliers = field(default_factory=TierMultipliers)
    unit_rates: UnitRates = UNSET


class Price(Struct, frozen=True, dict=True):
    """What a model costs from `effective_from` on. A `starter` price was made up at the first start."""

    id: str
    model: str
    tenant_id: str | None
    currency: str
    per_million: Rates
    min_cache_tokens: int
    implicit_ttl: str | None
    starter: bool
    effective_from: datetime
    created_at: datetime
    withdrawn_at: datetime | None
    tier_multipliers: TierMultipliers = field(default_factory=TierMultipliers)
    unit_rates: UnitRates = UNSET

    def rates(self, tier: str) -> RateCard:
        """The rate of each meter in a tier that is on sale."""
        return self._rate_cards[tier]

    @cached_property
    def _rate_cards(self) -> dict[str, RateCard]:
        rates = self.per_million.by_meter()
        rates |= {(meter, ""): rate for meter, rate in (self.unit_rates or {}).items()}
        return {
            tier: RateCard(self.tier_multipliers.applied(tier, rates))
            for tier in get_args(Tier)
            if self.tier_multipliers.of(tier) is not None
        }
