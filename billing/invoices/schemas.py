from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from billing.amounts import Amount
from billing.fields import Instant, Label
from billing.settings.schemas import Party
from billing.tokens import TokenClass

# "credit" is a credit note's.
LineKind = Literal[
    "usage", "promotion", "fee", "reservation", "included_credit", "discount", "minimum", "tax", "credit"
]
Status = Literal["preview", "draft", "finalized", "paid", "void"]
StatusFilter = Literal["draft", "finalized", "overdue", "paid", "void"]

ISSUED: tuple[Status, ...] = ("finalized", "paid")


class NewInvoice(Struct, frozen=True, forbid_unknown_fields=True):
    """Of all that is not yet invoiced, or all before `until`, which rounds down to 15 minutes."""

    tenant_id: str
    until: Instant | None = None


class NewPayment(Struct, frozen=True, forbid_unknown_fields=True):
    """Without `amount` it is all that remains. Each `reference` counts once, however often it is sent."""

    amount: Amount | None = None
    reference: Label | None = None


class NewCreditNote(Struct, frozen=True, forbid_unknown_fields=True):
    """`amount` includes tax. Without it, it is all that is left. Each `reference` makes one note."""

    reason: Label
    amount: Amount | None = None
    reference: Label | None = None


class Line(Struct, frozen=True):
    """A usage line's `quantity` is in tokens, and its `unit_price` for a million."""

    kind: LineKind
    description: str
    amount: Amount
    period_start: datetime
    period_end: datetime
    quantity: int | None = None
    unit_price: Amount | None = None
    model: str | None = None
    token_class: TokenClass | None = None
    ttl: str | None = None
    tier: str | None = None
    price_id: str | None = None


class CacheSavings(Struct, frozen=True):
    """Against the same prompts at the input rate. `net` is `by_reads` less `write_premiums`."""

    read_tokens: int
    written_tokens: int
    by_reads: Amount
    write_premiums: Amount
    net: Amount


class Movement(Struct, frozen=True):
    at: datetime
    description: str
    amount: Amount


class Statement(Struct, frozen=True):
    """A prepaid tenant's money, without promotional credit: opening + movements - total = closing."""

    opening_balance: Amount
    movements: list[Movement]
    closing_balance: Amount


class Invoice(Struct, frozen=True, kw_only=True):
    """Its `lines` sum to `total`, and `amount_due` is that less `paid_from_balance`. It is a statement if
    the tenant is prepaid.

    `usage_cost` and `promotion_used` are exact, and `rounding` is what their lines add to them. Once it is
    finalized, only `status` and the fields after it change.
    """

    id: str
    tenant_id: str
    number: str | None = None
    currency: str
    timezone: str
    period_start: datetime
    period_end: datetime
    seller: Party = Party()
    buyer: Party = Party()
    note: str | None = None
    lines: list[Line]
    subtotal: Amount
    tax: Amount
    total: Amount
    paid_from_balance: Amount = field(default_factory=Amount)
    amount_due: Amount = field(default_factory=Amount)
    usage_cost: Amount
    promotion_used: Amount
    rounding: Amount
    cache_savings: CacheSavings
    statement: Statement | None = None
    created_at: datetime
    finalized_at: datetime | None = None
    due_at: datetime | None = None

    status: Status
    amount_remaining: Amount = field(default_factory=Amount)
    paid_at: datetime | None = None
    voided_at: datetime | None = None
    payment_url: str | None = None
    failed_payments: int = 0


class CreditNote(Struct, frozen=True):
    """It lowers what remains of its invoice. Anything beyond that is the tenant's to spend."""

    id: str
    tenant_id: str
    invoice_id: str
    number: str
    reason: str
    reference: str | None
    currency: str
    subtotal: Amount
    tax: Amount
    total: Amount
    created_at: datetime


class Accrual(Struct, frozen=True):
    """What one invoice billed of one subscription's month, by kind of line.

    `share` is the part of the month that the subscription took up, such as "17/31", once that is over.
    """

    subscription_id: str
    month: str
    share: str | None
    amounts: dict[LineKind, Amount]


class Billed(Struct, frozen=True):
    """As much of an invoice as the next one needs to know."""

    id: str
    status: Status
    period_end: datetime
    total: Amount
    amount_remaining: Amount
    accruals: list[Accrual]


class Unpaid(Struct, frozen=True):
    id: str
    currency: str
    amount_remaining: Amount
    due_at: datetime
