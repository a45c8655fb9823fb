from sqlalchemy import Column, ForeignKey, Index, Integer, LargeBinary, Table, Text, UniqueConstraint

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import TimeColumn, metadata, table_of
from saltgate.billing.users.schemas import Session, User

users = table_of(
    "users",
    User,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("password_hash", Text),
    Column("link_hash", LargeBinary, unique=True),
    Column("link_made_by", Text),  # an actor, as in the audit log
    UniqueConstraint("email", "tenant_id"),  # the operator's have a null, and rely on the service's lock
    Index(None, "tenant_id"),  # one tenant's, or the operator's
    noun="user",
)

sessions = table_of(
    "sessions",
    Session,
    Column("user_id", ForeignKey(users.c.id), nullable=False),
    Column("secret_hash", LargeBinary, nullable=False, unique=True),
    Index(None, "user_id"),  # one user's
)

password_attempts = Table(
    "password_attempts",
    metadata,
    Column("subject", LargeBinary, primary_key=True),  # hashed: people type passwords as their email
    Column("attempts", Integer, nullable=False),
    Column("until", TimeColumn, nullable=False),
)
