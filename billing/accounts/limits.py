from typing import Annotated, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import Label, checked_label

SomeLimits = TypeVar("SomeLimits", bound="Limits")

Count = Annotated[int, Meta(ge=1, le=10**12)]
Quota = Annotated[int, Meta(ge=0, le=10**12)]
Weight = Annotated[int, Meta(ge=1, le=1000)]
Models = Annotated[list[Label], Meta(max_length=1000)]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """The limits of a tenant or of a key. Null is no limit. A month ends in the billing time zone."""

    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    concurrent_requests: Count | None = None
    monthly_budget: Amount | None = None
    allowed_models: Models | None = None

    def allows(self, model: str) -> bool:
        return self.allowed_models is None or model in self.allowed_models


class LimitsChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change of limits. One that is left out stays as it is, and null removes one."""

    requests_per_minute: Count | UnsetType | None = UNSET
    tokens_per_minute: Count | UnsetType | None = UNSET
    concurrent_requests: Count | UnsetType | None = UNSET
    monthly_budget: Amount | UnsetType | None = UNSET
    allowed_models: Models | UnsetType | None = UNSET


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
    if limits.allowed_models is None:
        return limits
    names = (checked_label(name, "limits.allowed_models") for name in limits.allowed_models)
    return replace(limits, allowed_models=list(dict.fromkeys(names)))
