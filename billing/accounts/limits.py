from typing import Annotated, Literal, Self, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Instant, Label, checked_label

SomeLimits = TypeVar("SomeLimits", bound="Limits")

Count = Annotated[int, Meta(ge=1, le=10**12)]
Quota = Annotated[int, Meta(ge=0, le=10**12)]
Weight = Annotated[int, Meta(ge=1, le=1000)]
Models = Annotated[list[Label], Meta(max_length=1000)]


class ModelLimits(Struct, frozen=True, forbid_unknown_fields=True):
    """A tenant's or a key's limits on one model. Null is no limit."""

    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    concurrent_requests: Count | None = None
    daily_budget: Amount | None = None
    monthly_budget: Amount | None = None

    def over(self, defaults: Self) -> Self:
        """These limits, and those of `defaults` where there is none."""
        return replace(defaults, **{name: own for name, own in asdict(self).items() if own is not None})


class PriorSpend(Struct, frozen=True, forbid_unknown_fields=True):
    """Spending at another gateway. It counts against `budget` on each day that begins before `until`."""

    budget: Literal["daily_budget", "monthly_budget"]
    amount: Amount
    until: Instant


LimitsByModel = Annotated[dict[Label, ModelLimits], Meta(max_length=1000)]
PriorSpends = Annotated[list[PriorSpend], Meta(max_length=2)]


class Limits(ModelLimits, frozen=True):
    """The limits of a tenant or of a key. Null is no limit. Days and months end in the billing time zone.

    `total_budget` is for all time. `models` has further limits, by served name.
    """

    total_budget: Amount | None = None
    allowed_models: Models | None = None
    models: LimitsByModel | None = None
    prior_spend: PriorSpends | None = None

    def allows(self, model: str) -> bool:
        return self.allowed_models is None or model in self.allowed_models

    def on(self, model: str) -> ModelLimits:
        """The further limits on one model."""
        return (self.models or {}).get(model, ModelLimits())

    def over(self, defaults: Self) -> Self:
        names = (defaults.models or {}) | (self.models or {})
        models = {name: self.on(name).over(defaults.on(name)) for name in names}
        return replace(super().over(defaults), models=models or None)


class LimitsChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change of limits. One that is left out stays as it is, and null removes one.

    `models` replaces the limits of all models.
    """

    requests_per_minute: Count | UnsetType | None = UNSET
    tokens_per_minute: Count | UnsetType | None = UNSET
    concurrent_requests: Count | UnsetType | None = UNSET
    daily_budget: Amount | UnsetType | None = UNSET
    monthly_budget: Amount | UnsetType | None = UNSET
    total_budget: Amount | UnsetType | None = UNSET
    allowed_models: Models | UnsetType | None = UNSET
    models: LimitsByModel | UnsetType | None = UNSET
    prior_spend: PriorSpends | UnsetType | None = UNSET


class TenantLimits(Limits, frozen=True):
    """A tenant's limits, with those that its keys cannot have separately.

    Null `cache_tokens` is a share of each model's pool, and 0 is no leases. Tenants share a full engine in
    proportion to their `weight`, and null is 1.
    """

    cache_tokens: Quota | None = None
    weight: Weight | None = None


class TenantLimitsChange(LimitsChange, frozen=True):
    cache_tokens: Quota | UnsetType | None = UNSET
    weight: Weight | UnsetType | None = UNSET


def checked_limits(limits: SomeLimits) -> SomeLimits:
    if limits.allowed_models is not None:
        if not all(name.replace(",", "").strip() for name in limits.allowed_models):
            problem = "has an entry that names no model. To allow all models, remove the limit."
            raise InvalidInputError.of("limits.allowed_models", problem)
        names = (checked_label(name, "limits.allowed_models") for name in limits.allowed_models)
        limits = replace(limits, allowed_models=list(dict.fromkeys(names)))
    return replace(limits, models=_checked_models(limits.models or {}))


def _checked_models(given: LimitsByModel) -> LimitsByModel | None:
    """The models that have any limit, by their checked names. A model may be named only once."""
    models: LimitsByModel = {}
    for text, limits in given.items():
        if (name := checked_label(text, "limits.models")) in models:
            raise InvalidInputError.of("limits.models", f"names {name!r} twice.")
        models[name] = limits
    return {name: limits for name, limits in models.items() if limits != ModelLimits()} or None
