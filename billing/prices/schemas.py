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
    """What a model costs from `effective_from` on. A `starter` price was made up at the first start.

    Only a tenant's own price can have an `effective_until`. One with a `list_price_id` is that price with
    `discount_percent` taken off its rates.
    """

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
    effective_until: datetime | None = None
    list_price_id: str | None = None
    discount_percent: Amount | None = None

    def ttls_not_in(self, other: "Price") -> list[str]:
        """The TTLs that this price sells and the other does not."""
        kept = other.per_million.ttls()
        return [name for seconds, name in self.per_million.ttls().items() if seconds not in kept]

    def tiers_not_in(self, other: "Price") -> list[str]:
        return [tier for tier in self._rate_cards if tier not in other._rate_cards]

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


class PriceTerms(Struct, frozen=True):
    """What a new price may change."""

    per_million: Rates
    min_cache_tokens: int
    implicit_ttl: str | None
    tier_multipliers: TierMultipliers
    unit_rates: UnitRates

    @classmethod
    def of(cls, price: Price) -> "PriceTerms":
        return cls(*(getattr(price, name) for name in cls.__struct_fields__))


class NewDiscount(Struct, frozen=True, forbid_unknown_fields=True):
    """A discount to give. Without `model` it is on all models; 0 on one model leaves that one out."""

    tenant_id: str
    percent: Amount
    model: Label | None = None
    effective_from: Instant | None = None
    effective_until: Instant | None = None


class Discount(Struct, frozen=True):
    """A `percent` off every rate of whichever list price is in force. The tenant's own price beats it."""

    id: str
    tenant_id: str
    model: str | None
    percent: Amount
    effective_from: datetime
    effective_until: datetime | None
    created_at: datetime
    withdrawn_at: datetime | None


class DiscountTerms(Struct, frozen=True):
    """What a new discount may change."""

    percent: Amount
    effective_until: datetime | None


class NewEnd(Struct, frozen=True, forbid_unknown_fields=True):
    """When a price or a discount ends, by default now."""

    at: Instant | None = None


class End(Struct, frozen=True):
    effective_until: datetime | None
