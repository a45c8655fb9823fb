from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, Self

from msgspec import UNSET, Meta, Struct, UnsetType, field
from msgspec.structs import replace

from saltgate.billing.accounts.limits import Limits, LimitsChange, TenantLimits, TenantLimitsChange
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.currencies import rounded_down
from saltgate.billing.core.fields import Instant, Label, Paragraph, PurchaseOrder

Billing = Literal["postpaid", "prepaid"]
SuspensionCause = Literal["operator", "overdue"]

_CAP_PLACES = 18


class NewTenant(Struct, frozen=True, forbid_unknown_fields=True):
    """A tenant to create. `credit_limit` is the most that a postpaid one may owe.

    An alert is raised when it has `low_balance` or less left to spend. Invoices go to `legal_name`, if set.
    `external_id` is its id in another system, which no other tenant has. With `stripe_customer_id`, it pays
    as that customer of Stripe's, and no new one is made for it. `purchase_order` is printed on its invoices.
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
    external_id: Label | None = None
    stripe_customer_id: Label | None = None
    purchase_order: PurchaseOrder | None = None


class TenantChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to a tenant. A field that is left out stays as it is."""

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
    external_id: Label | UnsetType | None = UNSET
    stripe_customer_id: Label | UnsetType | None = UNSET
    purchase_order: PurchaseOrder | UnsetType | None = UNSET


class Tenant(Struct, frozen=True):
    """A customer. `balance` is negative while it owes money, and `spent` is the cost of all its usage.

    `tax_covered` is how much `spent` can be with no tax still to come: the usage that has been invoiced, and
    promotional and drafted credit. `promotion_ends_at` is when the next promotion expires. Each of
    `plan_limits` applies where `limits` has none. `transcript_hours` is how long it has asked that prompts
    and replies be kept.
    """

    id: str
    name: str
    currency: str
    billing: Billing
    balance: Amount  # the ledger's running total
    spent: Amount  # and that of its usage entries alone
    credit_limit: Amount | None
    limits: TenantLimits
    created_at: datetime
    suspended_at: datetime | None
    cache_purged_at: datetime | None
    suspension_cause: SuspensionCause | None = None
    plan_id: str | None = None  # that of its open subscription
    plan_limits: TenantLimits = TenantLimits()  # a copy of the plan's, for workers to cache
    low_balance: Amount | None = None
    legal_name: str | None = None
    address: str | None = None
    email: str | None = None
    tax_id: str | None = None
    tax_percent: Amount | None = None
    reserved_tokens_per_minute: int = 0  # copied from the plan too
    tax_covered: Amount = field(default_factory=Amount)
    promotion_ends_at: datetime | None = None
    external_id: str | None = None
    stripe_customer_id: str | None = None  # one that the operator named, never one that Saltgate made
    transcript_hours: int | None = None
    purchase_order: str | None = None

    def with_limits_in_force(self) -> Self:
        return replace(self, limits=self.limits.over(self.plan_limits))

    @property
    def cache_epoch(self) -> int:
        return milliseconds(self.cache_purged_at) if self.cache_purged_at else 0

    @property
    def spending_cap(self) -> Amount | None:
        """The most that `spent` may come to, so that the money also pays the tax on it.

        Usage does not change it, so workers can cache it.
        """
        return None if (cap := self._signed_cap) is None else max(cap, Amount())

    @property
    def owes_more_than_its_usage(self) -> bool:
        """Whether fees alone have taken it past its credit, which `spending_cap` cannot show."""
        return (cap := self._signed_cap) is not None and cap < Amount()

    @property
    def _signed_cap(self) -> Amount | None:
        overdraft = Amount() if self.billing == "prepaid" else self.credit_limit
        if overdraft is None:
            return None
        cap = self.spent + self.balance + overdraft
        if self.tax_percent:
            before_tax = (cap - self.tax_covered).fraction / (1 + self.tax_percent.fraction / 100)
            cap = self.tax_covered + rounded_down(before_tax, _CAP_PLACES)
        return cap

    @property
    def left_to_spend(self) -> Amount | None:
        """What further usage may cost, or `None` if there is no cap."""
        return None if (cap := self.spending_cap) is None else max(cap - self.spent, Amount())


@dataclass(slots=True)
class LockedTenant:
    """The columns that posting needs of a tenant, read under its row lock."""

    id: str
    currency: str
    balance: Amount
    spent: Amount
    billing_epoch: int
    erased_at: datetime | None
    promotion_lapsed_at: datetime | None


class NewKey(Struct, frozen=True, forbid_unknown_fields=True):
    """A key to make. With `transcript_access` it may turn its tenant's transcripts on, and read them all.

    A `management` key manages the tenant's other keys and its alerts, and cannot call models.
    """

    name: Label = "default"
    limits: Limits | None = None
    expires_at: Instant | None = None
    transcript_access: bool = False
    management: bool = False


class KeyChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to a key. A field that is left out stays as it is."""

    name: Label | UnsetType = UNSET
    limits: LimitsChange | UnsetType = UNSET
    expires_at: Instant | UnsetType | None = UNSET
    transcript_access: bool | UnsetType = UNSET


class Rotation(Struct, frozen=True, forbid_unknown_fields=True):
    """A request for a new secret. `overlap_seconds` is the longest that any old one goes on working."""

    overlap_seconds: Annotated[int, Meta(ge=0, le=365 * 86_400)] = 86_400


class ApiKey(Struct, frozen=True):
    """A tenant's key. `hint` is the end of its secret, and empty for the playground's, which has none.

    A secret that was `imported` came as its hash, and its `hint` is "????" unless that came too.
    A `management` key manages the tenant's other keys and its alerts, and cannot call models.
    """

    id: str
    tenant_id: str
    name: str
    hint: str
    limits: Limits
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    previous_secret_expires_at: datetime | None
    imported: bool
    transcript_access: bool
    management: bool


class IssuedKey(ApiKey, frozen=True):
    """A key with its new secret, which is not stored and cannot be shown again."""

    secret: str


class OldSecret(Struct, frozen=True):
    """A secret from before a rotation, which works until `expires_at`."""

    hint: str
    expires_at: datetime


class ListedKey(ApiKey, frozen=True):
    """A key with those of its old secrets that still work."""

    old_secrets: list[OldSecret]


class RotatedKey(IssuedKey, frozen=True):
    """A key with its new secret, and the old ones that still work."""

    old_secrets: list[OldSecret]


class HashedKey(ApiKey, frozen=True):
    secret_hash: bytes
    old_secrets: dict[bytes, OldSecret]

    def opens_with(self, secret_hash: bytes, now: datetime) -> bool:
        old = self.old_secrets.get(secret_hash)
        return secret_hash == self.secret_hash or (old is not None and now < old.expires_at)


class Caller(Struct, frozen=True):
    """Whom a request comes from. The tenant's `limits` include its plan's, and its money may be stale."""

    tenant: Tenant
    key: ApiKey

    def may_use(self, model: str) -> bool:
        return self.tenant.limits.allows(model) and self.key.limits.allows(model)
