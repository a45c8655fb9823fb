from typing import Annotated, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace

from billing.amounts import Amount
from billing.fields import Label, checked_label

Changed = TypeVar("Changed", bound=Struct)
SomeLimits = TypeVar("SomeLimits", bound="Limits")

Count = Annotated[int, Meta(ge=1, le=10**12)]
Quota = Annotated[int, Meta(ge=0, le=10**12)]
Weight = Annotated[int, Meta(ge=1, le=1000)]
Models = Annotated[list[Label], Meta(max_length=1000)]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """Of a tenant or of a key. Null is no limit. A month is a calendar month in UTC."""

    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    concurrent_requests: Count | None = None
    monthly_budget: Amount | None = None
    allowed_models: Models | None = None

    def allows(self, model: str) -> bool:
        return self.allowed_models is None or model in self.allowed_models


class LimitsChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A limit that is left out stays as it is, and null removes one."""

    requests_per_minute: Count | UnsetType | None = UNSET
    tokens_per_minute: Count | UnsetType | None = UNSET
    concurrent_requests: Count | UnsetType | None = UNSET
    monthly_budget: Amount | UnsetType | None = UNSET
    allowed_models: Models | UnsetType | None = UNSET


class TenantLimits(Limits, frozen=True):
    """Its keys share one cache. Null `cache_tokens` is a share of each model's pool, and 0 is no leases.

    Tenants share a full engine in proportion to their `weight`, and null is 1.
    """

    cache_tokens: Quota | None = None
    weight: Weight | None = None


class TenantLimitsChange(LimitsChange, frozen=True):
    cache_tokens: Quota | UnsetType | None = UNSET
    weight: Weight | UnsetType | None = UNSET


def checked_limits(limits: SomeLimits) -> SomeLimits:
    if limits.allowed_models is None:
        return limits
    names = (checked_label(name, "limits.allowed_models") for name in limits.allowed_models)
    return replace(limits, allowed_models=list(dict.fromkeys(names)))


def changed(current: Changed, change: Struct) -> Changed:
    """`current` with the fields that `change` sets, down through nested structs."""
    values = {
        name: changed(getattr(current, name), value) if isinstance(value, Struct) else value
        for name, value in asdict(change).items()
        if value is not UNSET
    }
    return replace(current, **values)
