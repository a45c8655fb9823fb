from msgspec import Struct
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    column,
    false,
)
from sqlalchemy.schema import SchemaItem

from saltgate.billing.accounts.schemas import ApiKey, OldSecret, Tenant
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn, metadata, table_of

tenants = table_of(
    "tenants",
    Tenant,
    Column("tax_covered", AmountColumn, nullable=False, server_default="0"),
    Column("promotion_lapsed_at", TimeColumn),  # the latest expiry that took any credit back
    Column("billing_epoch", Integer, nullable=False),  # stamped on usage as it is recorded
    Column("erased_at", TimeColumn),  # requests from before it may store no content
    Column("reserved_tokens_per_minute", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    # Partial, or PostgreSQL would take a change to it for one to a key, and wait for rows that refer here.
    Index(None, "external_id", unique=True, postgresql_where=column("external_id").is_not(None)),
    noun="tenant",
)


def tenant_table_of(name: str, row: type[Struct], *more: SchemaItem, noun: str = "") -> Table:
    """A `table_of` rows that each belong to a tenant, with the index for a page of one tenant's."""
    owner: Column[str] = Column("tenant_id", ForeignKey(tenants.c.id), nullable=False)
    return table_of(name, row, owner, *more, Index(None, "tenant_id", "id"), noun=noun)


api_keys = tenant_table_of(
    "api_keys",
    ApiKey,
    Column("secret_hash", LargeBinary, nullable=False, unique=True),
    Column("imported", Boolean, nullable=False, server_default=false()),
    Column("transcript_access", Boolean, nullable=False, server_default=false()),
    Column("management", Boolean, nullable=False, server_default=false()),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    noun="key",
)

old_secrets = table_of(
    "old_secrets",
    OldSecret,
    Column("secret_hash", LargeBinary, primary_key=True),
    Column("key_id", ForeignKey(api_keys.c.id), nullable=False),
    Column("rotated_at", TimeColumn, nullable=False),
    Index(None, "key_id"),  # one key's
)

admin_keys = Table(
    "admin_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("secret_hash", LargeBinary, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("revoked_at", TimeColumn),
)
