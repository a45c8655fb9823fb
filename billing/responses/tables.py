from sqlalchemy import Column, ForeignKey, Index, LargeBinary, Table, Text

from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata

stored_responses = Table(
    "stored_responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("input", LargeBinary, nullable=False),
    Column("output", LargeBinary, nullable=False),
    Column("expires_at", TimeColumn, nullable=False),
    Index(None, "expires_at"),  # those that are due to be deleted
)
