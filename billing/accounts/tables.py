from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from billing.store.columns import AmountColumn, TimeColumn, metadata

tenants = Table(
    "tenants",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("currency", Text, nullable=False),
    Column("billing", Text, nullable=False),
    Column("balance", AmountColumn, nullable=False),  # the ledger's running total
    Column("billing_epoch", Integer, nullable=False),  # stamped on usage as it is recorded
    Column("created_at", TimeColumn, nullable=False),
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
    Column("created_at", TimeColumn, nullable=False),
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
