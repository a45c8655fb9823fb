from sqlalchemy import Column, ForeignKey, Index, Table, Text, UniqueConstraint

from billing.accounts.tables import tenants
from billing.store.columns import AmountColumn, TimeColumn, metadata

promotions = Table(
    "promotions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("amount", AmountColumn, nullable=False),
    Column("reference", Text, nullable=False),
    Column("starts_at", TimeColumn, nullable=False),
    Column("expires_at", TimeColumn, nullable=False),
    Column("expired", AmountColumn),
    UniqueConstraint("tenant_id", "reference"),  # one tenant's
    Index(None, "expired", "expires_at"),  # those that are due to expire
    info={"noun": "promotion"},
)

# What each draft or invoice took.
promotion_draws = Table(
    "promotion_draws",
    metadata,
    Column("promotion_id", ForeignKey(promotions.c.id), primary_key=True),
    Column("invoice_id", Text, primary_key=True),
    Column("amount", AmountColumn, nullable=False),
)
