from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, Self

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace

from billing.accounts.limits import Limits, LimitsChange, TenantLimits, TenantLimitsChange
from billing.amounts import Amount
from billing.clock import milliseconds
from billing.fields import Instant, Label, Paragraph

Billing = Literal["postpaid", "prepaid"]
SuspensionCause = Literal["operator", "overdue"]


class NewTenant(Struct, frozen=True, forbid_unknown_fields=True):
    """`credit_limit` is the most that a postpaid tenant may owe.

    An alert is raised when it has `low_balance` or less left to spend. Invoices go to `legal_name`, if set.
    """

    name: Label
    currency: str = "USD"
    billing: Billing = "postpaid"
    credit_limit: Amount | None = None
    limits: TenantLimits | None = None
    plan_id: str | None = None
    low_balance: Amount | None = None
    legal_name: Label | None = None
    address: Paragraph | None = None
    email: Label | None = None
    tax_id: Label | None = None
    tax_percent: Amount | None = None


class TenantChange(Struct, frozen=True, forbid_unknown_fields=True):
    """What is left out stays as it is."""

    name: Label | UnsetType = UNSET
    billing: Billing | UnsetType = UNSET
    credit_limit: Amount | UnsetType | None = UNSET
    limits: TenantLimitsChange | UnsetType = UNSET
    plan_id: str | UnsetType | None = UNSET
    low_balance: Amount | UnsetType | None = UNSET
    legal_name: Label | UnsetType | None = UNSET
    address: Paragraph | UnsetType | None = UNSET
    email: Label | UnsetType | None = UNSET
    tax_id: Label | UnsetType | None = UNSET
    tax_percent: Amount | UnsetType | None = UNSET


class Tenant(Struct, frozen=True):
    """`balance` is negative while a postpaid tenant owes money. `spent` is the cost of all its usage.

    Each of `plan_limits` applies where `limits` has none.
    """

    id: str
    name: str
    currency: str
    billing: Billing
    balance: Amount
    spent: Amount
    credit_limit: Amount | None
    limits: TenantLimits
    created_at: datetime
    suspended_at: datetime | None
    cache_purged_at: datetime | None
    suspension_cause: SuspensionCause | None = None
    plan_id: str | None = None
    plan_limits: TenantLimits = TenantLimits()
    low_balance: Amount | None = None
    legal_name: str | None = None
    address: str | None = None
    email: str | None = None
    tax_id: str | None = None
    tax_percent: Amount | None = None
    reserved_tokens_per_minute: int = 0

    def with_limits_in_force(self) -> Self:
        own = {name: limit for name, limit in asdict(self.limits).items() if limit is not None}
        return replace(self, limits=replace(self.plan_limits, **own))

    @property
    def cache_epoch(self) -> int:
        return milliseconds(self.cache_purged_at) if self.cache_purged_at else 0

    @property
    def spending_cap(self) -> Amount | None:
        """The most that `spent` may come to. Usage does not change it, so workers can cache it."""
        overdraft = Amount() if self.billing == "prepaid" else self.credit_limit
        return None if overdraft is None else max(self.spent + self.balance + overdraft, Amount())


@dataclass(slots=True)
class Standing:
    """A tenant's money, while its row is locked."""

    id: str
    currency: str
    billing: Billing
    balance: Amount
    spent: Amount
    billing_epoch: int
    erased_at: datetime | None


class NewKey(Struct, frozen=True, forbid_unknown_fields=True):
    name: Label = "default"
    limits: Limits | None = None
    expires_at: Instant | None = None


class KeyChange(Struct, frozen=True, forbid_unknown_fields=True):
    """What is left out stays as it is."""

    name: Label | UnsetType = UNSET
    limits: LimitsChange | UnsetType = UNSET
    expires_at: Instant | UnsetType | None = UNSET


class Rotation(Struct, frozen=True, forbid_unknown_fields=True):
    """`overlap_seconds` is how long the old secret goes on working."""

    overlap_seconds: Annotated[int, Meta(ge=0, le=365 * 86_400)] = 86_400


class ApiKey(Struct, frozen=True):
    """`hint` is the end of the secret, to tell keys apart. The playground's key has neither."""

    id: str
    tenant_id: str
    name: str
    hint: str
    limits: Limits
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    previous_secret_expires_at: datetime | None


class IssuedKey(ApiKey, frozen=True):
    """A key with its new secret, which is not stored and cannot be shown again."""

    secret: str


class HashedKey(ApiKey, frozen=True):
    secret_hash: bytes
    previous_secret_hash: bytes | None


class Caller(Struct, frozen=True):
    """Whom a request comes from. The tenant's `limits` include its plan's, and its money may be stale."""

    tenant: Tenant
    key: ApiKey

    def may_use(self, model: str) -> bool:
        return self.tenant.limits.allows(model) and self.key.limits.allows(model)
