from sqlalchemy import Boolean, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text, UniqueConstraint

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import TimeColumn, metadata, table_of
from saltgate.billing.users.schemas import (
    Authenticator,
    Domain,
    Identity,
    PendingSignIn,
    Provider,
    Session,
    User,
)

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
    Column("method", Text, nullable=False, server_default="password"),
    Index(None, "user_id"),  # one user's
)

pending_sign_ins = table_of(
    "pending_sign_ins",
    PendingSignIn,
    Column("user_id", ForeignKey(users.c.id), nullable=False),
    Column("secret_hash", LargeBinary, nullable=False, unique=True),
)

authenticators = table_of(
    "authenticators", Authenticator, Column("user_id", ForeignKey(users.c.id), nullable=False, unique=True)
)

recovery_codes = Table(
    "recovery_codes",
    metadata,
    Column("user_id", ForeignKey(users.c.id), primary_key=True),
    Column("code_hash", LargeBinary, primary_key=True),
)

sign_in_rules = Table(
    "sign_in_rules",
    metadata,
    Column("place", Text, primary_key=True),  # a tenant's id, or "operator"
    Column("requires_codes", Boolean, nullable=False),
    Column("requires_provider", Boolean, nullable=False),
)

providers = table_of(
    "sign_in_providers",
    Provider,
    Column("tenant_id", ForeignKey(tenants.c.id), unique=True),  # the operator's relies on the service's lock
    Column("encrypted_secret", Text, nullable=False),
    noun="provider",
)

domains = table_of(
    "sign_in_domains",
    Domain,
    Column("provider_id", ForeignKey(providers.c.id), nullable=False),
    UniqueConstraint("provider_id", "name"),
    Index(None, "name"),  # the providers of an email address
)

identities = table_of(
    "identities",
    Identity,
    Column("user_id", ForeignKey(users.c.id), nullable=False, unique=True),
    Column("provider_id", ForeignKey(providers.c.id), nullable=False),
    UniqueConstraint("provider_id", "subject"),
)

password_attempts = Table(
    "password_attempts",
    metadata,
    Column("subject", LargeBinary, primary_key=True),  # hashed: people type passwords as their email
    Column("attempts", Integer, nullable=False),
    Column("until", TimeColumn, nullable=False),
)
