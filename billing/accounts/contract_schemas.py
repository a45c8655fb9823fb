from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import Instant, Label
from saltgate.billing.core.months import month_name_after

MonthName = Annotated[str, Meta(max_length=7, examples=["2027-01"])]
Months = Annotated[int, Meta(ge=1, le=120)]
Quantity = Annotated[int, Meta(ge=1, le=1_000_000)]
FixedChargeKind = Literal["one_off", "recurring"]
CommitmentStatus = Literal["scheduled", "running", "ended", "cancelled"]


class NewCommitment(Struct, frozen=True, forbid_unknown_fields=True):
    """A promise to use `amount`, before tax, in `months` billing months, by default from this one."""

    amount: Amount
    months: Months
    first_month: MonthName | None = None


class CommitmentChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A correction. If it changes a true-up that was billed, the next invoice has the difference."""

    reason: Label
    amount: Amount | UnsetType = UNSET
    months: Months | UnsetType = UNSET
    first_month: MonthName | UnsetType = UNSET


class Cancellation(Struct, frozen=True, forbid_unknown_fields=True):
    """What was billed is given back on the next invoice, or with `credit_note` at once, by credit notes."""

    reason: Label
    credit_note: bool = False


class Commitment(Struct, frozen=True):
    """`credited_invoice_ids` are the invoices whose line for it a credit note gave back."""

    id: str
    tenant_id: str
    currency: str
    amount: Amount
    first_month: str
    months: int
    created_at: datetime
    cancelled_at: datetime | None
    credited_invoice_ids: list[str]

    @property
    def last_month(self) -> str:
        return month_name_after(self.first_month, self.months - 1)

    @property
    def term(self) -> str:
        return " to ".join(dict.fromkeys([self.first_month, self.last_month]))


class BilledPart(Struct, frozen=True):
    """What one issued invoice has of a commitment's true-up or of a fixed charge."""

    invoice_id: str
    number: str
    amount: Amount


class MonthUse(Struct, frozen=True):
    """`used` is the month's `usage`, less the plan's included credit and discount, plus its minimum."""

    month: str
    usage: Amount
    used: Amount


class CommitmentBalance(Commitment, frozen=True):
    """A commitment as of now, with usage that is on no invoice yet.

    `billed` is the true-up on issued invoices, and `unbilled` what is still to add to it or give back.
    """

    status: CommitmentStatus
    starts_at: datetime
    ends_at: datetime
    used: Amount
    remaining: Amount
    used_by_month: list[MonthUse]
    billed: Amount
    unbilled: Amount
    invoices: list[BilledPart]


class NewFixedCharge(Struct, frozen=True, forbid_unknown_fields=True):
    """A line to bill: once at `starts_at`, or for each month from then until `ends_at`.

    `starts_at` is now by default. Each `reference` counts once for a tenant, however often it is sent.
    """

    description: Label
    unit_amount: Amount
    kind: FixedChargeKind = "one_off"
    quantity: Quantity = 1
    starts_at: Instant | None = None
    ends_at: Instant | None = None
    reference: Label | None = None


class FixedChargeEnd(Struct, frozen=True, forbid_unknown_fields=True):
    """When a recurring charge ends: now if `ends_at` is left out, and never if it is null."""

    ends_at: Instant | UnsetType | None = UNSET
    reason: Label | None = None


class FixedCharge(Struct, frozen=True):
    """`credited_invoice_ids` are the invoices whose lines for it a credit note gave back."""

    id: str
    tenant_id: str
    kind: FixedChargeKind
    description: str
    quantity: int
    unit_amount: Amount
    currency: str
    starts_at: datetime
    ends_at: datetime | None
    reference: str | None
    created_at: datetime
    withdrawn_at: datetime | None
    credited_invoice_ids: list[str]

    @property
    def amount(self) -> Amount:
        """What it comes to once, or for a whole month."""
        return self.unit_amount * Amount(self.quantity)


class FixedChargeBalance(FixedCharge, frozen=True):
    """`billed` is what issued invoices have of it, and `unbilled` what is due beyond that so far."""

    billed: Amount
    unbilled: Amount
    invoices: list[BilledPart]


class Contract(Struct, frozen=True):
    """All of a tenant's commitments and fixed charges, oldest first, with those that were taken back."""

    commitments: list[Commitment] = []
    fixed_charges: list[FixedCharge] = []

    @property
    def terms(self) -> list[Commitment | FixedCharge]:
        return [*self.commitments, *self.fixed_charges]
