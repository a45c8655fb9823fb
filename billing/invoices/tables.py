from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, Table, Text

from billing.accounts.tables import tenants
from billing.invoices.schemas import Accrual, CacheSavings, Line, Statement
from billing.settings.schemas import Party
from billing.store.columns import AmountColumn, StructColumn, TimeColumn, metadata

_AMOUNTS = "subtotal", "tax", "total"
_MORE_AMOUNTS = "paid_from_balance", "amount_due", "usage_cost", "promotion_used", "rounding"

# Once a row has a number, triggers refuse to delete it or to change any column above `status`.
invoices = Table(
    "invoices",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("number", Text, unique=True),
    Column("currency", Text, nullable=False),
    Column("timezone", Text, nullable=False),
    Column("period_start", TimeColumn, nullable=False),
    Column("period_end", TimeColumn, nullable=False),
    Column("seller", StructColumn(Party), nullable=False),
    Column("buyer", StructColumn(Party), nullable=False),
    Column("note", Text),
    Column("lines", StructColumn(list[Line]), nullable=False),
    *(Column(name, AmountColumn, nullable=False) for name in _AMOUNTS + _MORE_AMOUNTS),
    Column("cache_savings", StructColumn(CacheSavings), nullable=False),
    Column("statement", StructColumn(Statement | None), nullable=False),  # type: ignore[arg-type]
    Column("accruals", StructColumn(list[Accrual]), nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("finalized_at", TimeColumn),
    Column("due_at", TimeColumn),
    Column("status", Text, nullable=False),
    Column("amount_remaining", AmountColumn, nullable=False),
    Column("paid_at", TimeColumn),
    Column("voided_at", TimeColumn),
    Column("payment_url", Text),
    Column("failed_payments", Integer, nullable=False),
    Index(None, "tenant_id", "id"),  # one tenant's
    Index(None, "status", "due_at"),  # those that are overdue
    info={"noun": "invoice"},
)

# Triggers refuse every UPDATE and DELETE.
credit_notes = Table(
    "credit_notes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("invoice_id", ForeignKey(invoices.c.id), nullable=False),
    Column("number", Text, nullable=False, unique=True),
    Column("reason", Text, nullable=False),
    Column("reference", Text),
    Column("currency", Text, nullable=False),
    *(Column(name, AmountColumn, nullable=False) for name in _AMOUNTS),
    Column("created_at", TimeColumn, nullable=False),
    Index(None, "tenant_id", "id"),  # one tenant's
    info={"noun": "credit note"},
)

# Not a sequence, which would leave a gap for each transaction that fails.
document_numbers = Table(
    "document_numbers",
    metadata,
    Column("series", Text, primary_key=True),
    Column("last", BigInteger, nullable=False),
)
