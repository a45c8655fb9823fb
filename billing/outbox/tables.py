from sqlalchemy import Column, ForeignKey, Index, Integer, Table, Text, UniqueConstraint

from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    Column("topic", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("version", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("refusals", Integer, nullable=False),
    Column("last_error", Text),
    Column("due_at", TimeColumn, nullable=False),
    Column("leased_until", TimeColumn),
    Column("created_at", TimeColumn, nullable=False),
    UniqueConstraint("topic", "subject"),
    Index(None, "topic", "due_at"),  # what is due
)
