from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Table, Text

from billing.accounts.limits import TenantLimits
from billing.accounts.tables import tenants
from billing.store.columns import AmountColumn, StructColumn, TimeColumn, metadata

plans = Table(
    "plans",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("currency", Text, nullable=False),
    Column("monthly_fee", AmountColumn, nullable=False),
    Column("included_credit", AmountColumn, nullable=False),
    Column("discount_percent", AmountColumn, nullable=False),
    Column("minimum_spend", AmountColumn, nullable=False),
    Column("reserved_tokens_per_minute", BigInteger, nullable=False),
    Column("reservation_fee", AmountColumn, nullable=False),
    Column("limits", StructColumn(TenantLimits), nullable=False),
    Column("archived", Boolean, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    info={"noun": "plan"},
)

subscriptions = Table(
    "subscriptions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("plan_id", ForeignKey(plans.c.id), nullable=False),
    Column("starts_at", TimeColumn, nullable=False),
    Column("ends_at", TimeColumn),
    Index(None, "tenant_id"),  # one tenant's history
)
