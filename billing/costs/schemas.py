from datetime import datetime

from msgspec import Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Instant, Label
from saltgate.billing.core.warnings import ChangeWarning
from saltgate.billing.prices.offers import ScheduledTier
from saltgate.billing.prices.tiers import TierMultipliers, checked_multipliers
from saltgate.billing.prices.timeline import Status
from saltgate.billing.prices.wording import per_million_text


class TokenCosts(Struct, frozen=True, forbid_unknown_fields=True):
    """What a million tokens cost the operator.

    A cache write costs as `input`, and so does a read unless `cache_read` is given. `tier_multipliers` are
    for a supplier that charges more or less for a tier.
    """

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    tier_multipliers: dict[ScheduledTier, Amount] = {}

    def __post_init__(self) -> None:
        try:
            checked_multipliers(TierMultipliers(**self.tier_multipliers))
        except InvalidInputError as error:
            raise ValueError(str(error).removesuffix(".")) from None  # msgspec then adds the field's path

    def rate(self, meter: str, tier: str) -> Amount | None:
        """The rate of a token class in a tier. Other meters have none."""
        read = self.input if self.cache_read is None else self.cache_read
        rates = {"uncached": self.input, "cache_write": self.input, "cache_read": read, "output": self.output}
        factors = {str(name): factor for name, factor in self.tier_multipliers.items()}
        return rates[meter] * factors.get(tier, Amount(1)) if meter in rates else None

    def times(self, factor: Amount) -> "TokenCosts":
        read = self.cache_read and self.cache_read * factor
        return TokenCosts(self.input * factor, self.output * factor, read, self.tier_multipliers)


class NewCost(Struct, frozen=True, forbid_unknown_fields=True):
    """A cost to set, either `per_million` tokens or `per_hour`. `member` is needed if the model has several.

    It may start in the past. `effective_from` is rounded down to a quarter of an hour, and `effective_until`
    up.
    """

    model: Label
    member: Label | None = None
    per_million: TokenCosts | None = None
    per_hour: Amount | None = None
    currency: str = "USD"
    effective_from: Instant | None = None
    effective_until: Instant | None = None
    note: Label | None = None


class CostEnd(Struct, frozen=True, forbid_unknown_fields=True):
    """When a cost ends, by default now. It is rounded up to a quarter of an hour."""

    at: Instant | None = None


class CostRates(Struct, frozen=True):
    """What a new cost may change."""

    per_million: TokenCosts | None
    per_hour: Amount | None
    currency: str


class StoredCost(Struct, frozen=True):
    id: str
    model: str
    member: str
    per_million: TokenCosts | None
    per_hour: Amount | None
    currency: str
    effective_from: datetime
    effective_until: datetime | None
    note: str | None
    created_at: datetime
    withdrawn_at: datetime | None

    @property
    def name(self) -> str:
        return f"{self.member} of {self.model}"

    @property
    def rates_text(self) -> str:
        if rates := self.per_million:
            return per_million_text(rates.input, rates.output, self.currency)
        return f"{money_text(self.per_hour or Amount(), self.currency)} an hour"


class Cost(StoredCost, frozen=True):
    """What a member costs from `effective_from`, until `effective_until` or until the next one starts.

    That is `replaced_at`, if it comes first.
    """

    replaced_at: datetime | None
    status: Status

    @property
    def ends_at(self) -> datetime | None:
        return self.replaced_at or self.effective_until

    def covers(self, moment: datetime) -> bool:
        has_ended = self.ends_at is not None and self.ends_at <= moment
        return self.withdrawn_at is None and self.effective_from <= moment and not has_ended


class CostWithWarnings(Cost, frozen=True):
    """A cost that was just set, with the prices that are below it or cannot be compared with it."""

    warnings: list[ChangeWarning]
