from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table, Text, false

from saltgate.billing.accounts.tables import tenant_table_of
from saltgate.billing.core.store.columns import StructColumn, metadata
from saltgate.billing.invoices.schemas import Accrual, CreditNote, Invoice, Settlement

# Once a row has a number, triggers refuse to delete it or to change any field before `status`.
invoices = tenant_table_of(
    "invoices",
    Invoice,
    Column("number", Text, unique=True),
    Column("has_own_purchase_order", Boolean, nullable=False, server_default=false()),
    Column("revision", Integer, nullable=False, server_default="1"),
    Column("settlements", StructColumn(list[Settlement]), nullable=False, server_default="[]"),
    Column("accruals", StructColumn(list[Accrual]), nullable=False),
    Index(None, "status", "due_at"),  # those that are overdue
    noun="invoice",
)

# Triggers refuse every UPDATE and DELETE.
credit_notes = tenant_table_of(
    "credit_notes",
    CreditNote,
    Column("invoice_id", ForeignKey(invoices.c.id), nullable=False),
    Column("number", Text, nullable=False, unique=True),
    noun="credit note",
)

# Not a sequence, which would leave a gap for each transaction that fails.
document_numbers = Table(
    "document_numbers",
    metadata,
    Column("series", Text, primary_key=True),
    Column("last", BigInteger, nullable=False),
)
