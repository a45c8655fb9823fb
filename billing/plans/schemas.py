from datetime import datetime

from msgspec import UNSET, Struct, UnsetType, field

from billing.accounts.limits import Quota, TenantLimits, TenantLimitsChange
from billing.amounts import Amount
from billing.fields import Label


class NewPlan(Struct, frozen=True, forbid_unknown_fields=True):
    """The amounts are for a whole month. `limits` are the defaults of the plan's tenants.

    `reservation_fee` buys `reserved_tokens_per_minute`, which go first and cost nothing more.
    """

    name: Label
    currency: str = "USD"
    monthly_fee: Amount = field(default_factory=Amount)
    included_credit: Amount = field(default_factory=Amount)
    discount_percent: Amount = field(default_factory=Amount)
    minimum_spend: Amount = field(default_factory=Amount)
    limits: TenantLimits | None = None
    reserved_tokens_per_minute: Quota = 0
    reservation_fee: Amount = field(default_factory=Amount)


class PlanChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A plan's money never changes: make another, and move tenants to it. None can join an archived one."""

    name: Label | UnsetType = UNSET
    limits: TenantLimitsChange | UnsetType = UNSET
    archived: bool | UnsetType = UNSET


class Plan(Struct, frozen=True):
    id: str
    name: str
    currency: str
    monthly_fee: Amount
    included_credit: Amount
    discount_percent: Amount
    minimum_spend: Amount
    limits: TenantLimits
    archived: bool
    created_at: datetime
    reserved_tokens_per_minute: int = 0
    reservation_fee: Amount = field(default_factory=Amount)


class Subscription(Struct, frozen=True):
    """A tenant's time on a plan. It starts and ends between rollups."""

    id: str
    tenant_id: str
    plan_id: str
    starts_at: datetime
    ends_at: datetime | None
