from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from billing.amounts import Amount
from billing.fields import Instant, Label
from billing.prices.tiers import TierMultipliers
from billing.prices.ttl import ttl_seconds
from billing.tokens import TokenClass, Tokens

DEFAULT_IMPLICIT_TTL = "30m"


class Rates(Struct, frozen=True, forbid_unknown_fields=True):
    """What a million tokens of each class cost. `cache_write` is by TTL, such as "5m" or "1h"."""

    input: Amount
    output: Amount
    cache_read: Amount
    cache_write: dict[str, Amount] = {}

    def cost(self, tokens: Tokens) -> Amount:
        """The one pricing function: records, reports and the ledger all go through it."""
        cost = (
            self.input.per_million(tokens.uncached)
            + self.cache_read.per_million(tokens.cache_read)
            + self.output.per_million(tokens.output)
        )
        for ttl, written in tokens.cache_write.items():
            cost += self.cache_write[ttl].per_million(written)
        return cost

    def times(self, multiplier: Amount) -> "Rates":
        """A write buys retention, which costs the operator the same in every tier. So it is never cheaper."""
        writes = {ttl: rate * max(multiplier, Amount(1)) for ttl, rate in self.cache_write.items()}
        return Rates(self.input * multiplier, self.output * multiplier, self.cache_read * multiplier, writes)

    def rate(self, token_class: TokenClass, ttl: str) -> Amount:
        if token_class == "cache_write":
            return self.cache_write[ttl]
        return self.input if token_class == "uncached" else getattr(self, token_class)

    def ttls(self) -> dict[int, str]:
        """Those on sale, by their seconds, shortest first."""
        return dict(sorted((ttl_seconds(ttl, "cache_write"), ttl) for ttl in self.cache_write))

    def most_for(self, prompt: Tokens) -> Amount:
        """The cost if each token falls in the dearest class that it can. `prompt` has it read nothing."""
        unmarked = max(self.input, self.cache_read)
        cost = unmarked.per_million(prompt.uncached)
        for ttl, marked in prompt.cache_write.items():
            cost += max(unmarked, self.cache_write[ttl]).per_million(marked)
        return cost


class NewPrice(Struct, frozen=True, forbid_unknown_fields=True):
    """Without `tenant_id` it is the list price. `currency` defaults to the tenant's, or to USD."""

    model: Label
    per_million: Rates
    tenant_id: str | None = None
    currency: str | None = None
    effective_from: Instant | None = None
    min_cache_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 1024
    implicit_ttl: str | None = DEFAULT_IMPLICIT_TTL
    tier_multipliers: TierMultipliers = field(default_factory=TierMultipliers)


class Price(Struct, frozen=True):
    """`starter` marks a price that Saltgate made up at first start."""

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

    def rates(self, tier: str) -> Rates:
        """For a tier that is on sale."""
        if tier == "default":
            return self.per_million
        multiplier = self.tier_multipliers.of(tier)
        assert multiplier is not None
        return self.per_million.times(multiplier)
