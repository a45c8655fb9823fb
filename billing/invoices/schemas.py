from datetime import datetime
from typing import Literal, Self

from msgspec import Struct, field

from saltgate.billing.accounts.settings import Party
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import Instant, Label, PurchaseOrder

# "credit" is a credit note's.
LineKind = Literal[
    "usage",
    "promotion",
    "fee",
    "reservation",
    "included_credit",
    "discount",
    "minimum",
    "commitment",
    "one_off",
    "recurring",
    "tax",
    "credit",
]
InvoiceStatus = Literal["preview", "draft", "finalized", "paid", "void"]
StatusFilter = Literal["draft", "issued", "finalized", "overdue", "paid", "void"]
WaitsFor = Literal["charges", "seller"]
# "invoice" is another one, with a negative total. "carried" moves an amount between invoice and balance.
SettlementKind = Literal[
    "payment", "credit", "refund", "dispute", "write_off", "credit_note", "invoice", "carried"
]
SettledAs = Literal["paid", "credited", "written_off"]

ISSUED: tuple[InvoiceStatus, ...] = ("finalized", "paid")


class NewInvoice(Struct, frozen=True, forbid_unknown_fields=True):
    """A draft to make, of all that is uninvoiced, or all before `until`, which rounds down to 15 minutes."""

    tenant_id: str
    until: Instant | None = None


class DraftChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A correction to one draft. Its tenant keeps its own `purchase_order`."""

    purchase_order: PurchaseOrder | None


class NewPayment(Struct, frozen=True, forbid_unknown_fields=True):
    """A payment, of all that remains without `amount`. Each `reference` counts once, however often sent."""

    amount: Amount | None = None
    reference: Label | None = None


class NewCreditNote(Struct, frozen=True, forbid_unknown_fields=True):
    """A credit note to issue. `amount` includes tax, and by default is all. A `reference` makes one note."""

    reason: Label
    amount: Amount | None = None
    reference: Label | None = None


class InvoiceLine(Struct, frozen=True, rename={"meter": "token_class"}):
    """One line. For usage, `quantity` is in the meter's unit, and `unit_price` is its rate."""

    kind: LineKind
    description: str
    amount: Amount
    period_start: datetime
    period_end: datetime
    quantity: int | None = None
    unit_price: Amount | None = None
    model: str | None = None
    meter: str | None = None
    ttl: str | None = None
    tier: str | None = None
    price_id: str | None = None


class CacheSavings(Struct, frozen=True):
    """What caching saved against the input rate. `net` is `by_reads` less `write_premiums`."""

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


class Settlement(Struct, frozen=True):
    """Money applied to an invoice, or with a negative `amount` taken back from it.

    `source_id` names the payment, credit note or invoice that it came from. `at` is null for what was applied
    as the invoice was issued.
    """

    kind: SettlementKind
    source_id: str | None
    reference: str | None
    amount: Amount
    at: datetime | None

    def undone(self, at: datetime) -> "Settlement":
        return Settlement(self.kind, self.source_id, self.reference, -self.amount, at)


class Invoice(Struct, frozen=True, kw_only=True):
    """An invoice, or for a prepaid tenant a statement.

    Its `lines` sum to `total`, and `amount_due` is that less `paid_from_balance`. `usage_cost` and
    `promotion_used` are exact, and `rounding` is what their lines add to them. Once it is finalized, only
    `status` and the fields after it change, and one without a `due_at` gets it if a reversal reopens it.

    What is owed is `amount_remaining`: `total` less the `settlements`. The status "paid" means that nothing
    remains, and `settled_as` says whether credit notes alone or a write-off brought that about.

    `revision` rises whenever a draft changes. With `has_own_purchase_order`, it does not follow its tenant's.
    `waits_for` is why a month's draft was not issued by itself.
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
    purchase_order: str | None = None
    has_own_purchase_order: bool = False
    lines: list[InvoiceLine]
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
    revision: int = 1
    created_at: datetime
    finalized_at: datetime | None = None
    due_at: datetime | None = None

    status: InvoiceStatus
    amount_remaining: Amount = field(default_factory=Amount)
    settlements: list[Settlement] = []
    settled_as: SettledAs | None = None
    paid_at: datetime | None = None
    voided_at: datetime | None = None
    payment_url: str | None = None
    failed_payments: int = 0
    waits_for: WaitsFor | None = None

    @property
    def paid_usage(self) -> Amount:
        """The exact cost of the usage that promotional credit did not pay for."""
        return self.usage_cost - self.promotion_used

    @property
    def drafted_credit(self) -> Amount:
        """While it waits, how much less than its usage it comes to before tax, as with included credit."""
        less = self.paid_usage - max(self.subtotal, Amount())
        return max(less, Amount()) if self.waits_for else Amount()

    @property
    def lacks(self) -> list[WaitsFor]:
        """What it would need to be issued without an operator."""
        has: dict[WaitsFor, object] = {"charges": self.total or self.amount_due, "seller": self.seller.name}
        return [name for name, value in has.items() if not value]


class Billed(Struct, frozen=True):
    """What the audit log keeps of an invoice."""

    total: Amount
    period_start: datetime
    period_end: datetime

    @classmethod
    def of(cls, invoice: Invoice) -> Self:
        return cls(invoice.total, invoice.period_start, invoice.period_end)


class CreditNote(Struct, frozen=True):
    """A credit that lowers what remains of an invoice. Anything beyond that is the tenant's to spend.

    One with `reverses_id` cancels that note, and has its amounts with the opposite sign.
    """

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
    reverses_id: str | None


class Accrual(Struct, frozen=True):
    """What one invoice billed for one source in one month, by kind of line.

    The source is a subscription, a fixed charge or a commitment, or the tenant itself for all of its usage.
    `share` is the part of the month that a subscription took up, such as "17/31", once that is over.
    `paid_usage` is the exact cost of a subscription's usage, less promotional credit, if it was stored.
    """

    source_id: str = field(name="subscription_id")
    month: str
    share: str | None
    amounts: dict[LineKind, Amount]
    paid_usage: Amount | None = None


class InvoiceSummary(Struct, frozen=True):
    """As much of an invoice as the next one needs to know."""

    id: str
    number: str | None
    status: InvoiceStatus
    waits_for: WaitsFor | None
    period_start: datetime
    period_end: datetime
    total: Amount
    amount_remaining: Amount
    settlements: list[Settlement]
    accruals: list[Accrual]
    usage_cost: Amount


class UnpaidInvoice(Struct, frozen=True):
    id: str
    currency: str
    amount_remaining: Amount
    due_at: datetime
