from typing import cast

from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, Table, Text, UniqueConstraint

from saltgate.billing.accounts.tables import tenant_table_of, tenants
from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.schemas import CacheUse
from saltgate.billing.core.store.columns import StructColumn, metadata

_OFFSETS = StructColumn(cast("type[list[int] | None]", list[int] | None))

leases = Table(
    "leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("model", Text, nullable=False),
    Column("tip", Text, nullable=False),  # the block hash at `stop`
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

cache_uses = tenant_table_of(
    "cache_uses",
    CacheUse,
    Column("at_ms", BigInteger, nullable=False),
    Column("trail", Text, key="block_hashes", nullable=False),
    Column("snapshots", _OFFSETS, nullable=False, server_default="null"),
)
