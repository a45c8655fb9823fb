from sqlalchemy import Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata

users = Table(
    "users",
    metadata,
    Column("id", Text, primary_key=True),
    Column("email", Text, unique=True),
    Column("role", Text, nullable=False),
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("password_hash", Text),
    Column("link_hash", LargeBinary, unique=True),
    Column("link_made_by", Text),  # an actor, as in the audit log
    Column("link_expires_at", TimeColumn),
    Column("created_at", TimeColumn, nullable=False),
    Column("joined_at", TimeColumn),
    Index(None, "tenant_id"),  # one tenant's, or the operator's
    info={"noun": "user"},
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", ForeignKey(users.c.id), nullable=False),
    Column("secret_hash", LargeBinary, nullable=False, unique=True),
    Column("address", Text, nullable=False),
    Column("browser", Text, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("expires_at", TimeColumn, nullable=False),
    Index(None, "user_id"),  # one user's
)

password_attempts = Table(
    "password_attempts",
    metadata,
    Column("subject", LargeBinary, primary_key=True),  # hashed: people type passwords as their email
    Column("attempts", Integer, nullable=False),
    Column("until", TimeColumn, nullable=False),
)
