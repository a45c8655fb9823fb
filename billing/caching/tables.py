from typing import cast

from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, Table, Text, UniqueConstraint

from billing.accounts.tables import tenants
from billing.caching.prefixes import Prefix
from billing.caching.schemas import Span
from billing.store.columns import StructColumn, metadata
from billing.tokens import Tokens

_OFFSETS = StructColumn(cast("type[list[int] | None]", list[int] | None))

leases = Table(
    "leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("model", Text, nullable=False),
    Column("tip", Text, nullable=False),  # the fingerprint at `stop`
    Column("start", Integer, nullable=False),
    Column("stop", Integer, nullable=False),
    Column("ttl", BigInteger, nullable=False),
    Column("expires_ms", BigInteger, nullable=False),
    Column("request_id", Text, nullable=False),
    Column("prefix", StructColumn(Prefix), nullable=False),
    UniqueConstraint("tenant_id", "tip", "start"),  # the row that a read renews
    Index(None, "tenant_id", "id"),  # a page of one tenant's leases
    Index(None, "expires_ms"),  # those that are due to be deleted
)

cache_uses = Table(
    "cache_uses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("key_id", Text, nullable=False),
    Column("price_id", Text, nullable=False),
    Column("tier", Text, nullable=False),
    Column("at_ms", BigInteger, nullable=False),
    Column("block_size", Integer, nullable=False),
    Column("trail", Text, nullable=False),
    Column("marked", Integer, nullable=False),
    Column("tokens", StructColumn(Tokens), nullable=False),
    Column("reads", StructColumn(list[Span]), nullable=False),
    Column("writes", StructColumn(list[Span]), nullable=False),
    Column("snapshots", _OFFSETS, nullable=False, server_default="null"),
    Index(None, "tenant_id", "id"),  # one tenant's history, for advice
)
