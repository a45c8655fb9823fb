from sqlalchemy import Column, ForeignKey, Index, Table, Text, UniqueConstraint

from billing.accounts.tables import tenants
from billing.store.columns import AmountColumn, TimeColumn, metadata

# Triggers, made by the first migration, refuse every UPDATE and DELETE.
ledger_entries = Table(
    "ledger_entries",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("kind", Text, nullable=False),
    Column("debit", Text, nullable=False),
    Column("credit", Text, nullable=False),
    Column("amount", AmountColumn, nullable=False),
    Column("currency", Text, nullable=False),
    Column("reference", Text),
    Column("created_at", TimeColumn, nullable=False),
    UniqueConstraint("tenant_id", "kind", "reference"),  # an entry by its reference; all of a kind
    Index(None, "tenant_id", "id"),  # a page of one tenant's entries
)
