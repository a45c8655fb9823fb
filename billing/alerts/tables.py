from sqlalchemy import JSON, Column, ForeignKey, Index, Table, Text, UniqueConstraint

from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata

alerts = Table(
    "alerts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("type", Text, nullable=False),
    Column("occasion", Text, nullable=False),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("data", JSON, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("delivered_at", TimeColumn),
    UniqueConstraint("type", "occasion"),  # so that all replicas together raise it once
    Index(None, "tenant_id", "id"),  # a page of one tenant's
    info={"noun": "alert"},
)
