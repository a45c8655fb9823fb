from sqlalchemy import JSON, Column, ForeignKey, Index, Table, Text

from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata

# Triggers, made by its migration, refuse every UPDATE and DELETE.
audit_events = Table(
    "audit_events",
    metadata,
    Column("id", Text, primary_key=True),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("target_id", Text, nullable=False),
    Column("details", JSON, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Index(None, "tenant_id", "id"),  # a page of the events about one tenant
)
