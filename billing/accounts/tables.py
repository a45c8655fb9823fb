from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from billing.accounts.limits import Limits, TenantLimits
from billing.store.columns import AmountColumn, StructColumn, TimeColumn, metadata

tenants = Table(
    "tenants",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("currency", Text, nullable=False),
    Column("billing", Text, nullable=False),
    Column("balance", AmountColumn, nullable=False),  # the ledger's running total
    Column("spent", AmountColumn, nullable=False),  # and that of its usage entries alone
    Column("credit_limit", AmountColumn),
    Column("limits", StructColumn(TenantLimits), nullable=False),
    Column("billing_epoch", Integer, nullable=False),  # stamped on usage as it is recorded
    Column("created_at", TimeColumn, nullable=False),
    Column("suspended_at", TimeColumn),
    Column("suspension_cause", Text),
    Column("cache_purged_at", TimeColumn),
    Column("erased_at", TimeColumn),  # requests from before it may store no content
    Column("plan_id", Text),  # that of its open subscription
    Column("plan_limits", StructColumn(TenantLimits), nullable=False),  # a copy, for workers to cache
    Column("reserved_tokens_per_minute", BigInteger, nullable=False),  # and so is this
    Column("low_balance", AmountColumn),
    Column("legal_name", Text),
    Column("address", Text),
    Column("email", Text),
    Column("tax_id", Text),
    Column("tax_percent", AmountColumn),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    info={"noun": "tenant"},
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("name", Text, nullable=False),
    Column("hint", Text, nullable=False),
    Column("secret_hash", LargeBinary, nullable=False, unique=True),
    Column("previous_secret_hash", LargeBinary),
    Column("previous_secret_expires_at", TimeColumn),
    Column("limits", StructColumn(Limits), nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("expires_at", TimeColumn),
    Column("revoked_at", TimeColumn),
    Column("revision", BigInteger, nullable=False),
    Index(None, "tenant_id", "id"),  # a page of one tenant's keys
    Index(None, "revision"),  # what changed since a worker last looked
    info={"noun": "key"},
)

admin_keys = Table(
    "admin_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("secret_hash", LargeBinary, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("revoked_at", TimeColumn),
)
