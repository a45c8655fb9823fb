from typing import Any

from sqlalchemy import (
    JSON,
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
)

from saltgate.billing.accounts.tables import api_keys, tenant_table_of, tenants
from saltgate.billing.caching.schemas import CacheReport
from saltgate.billing.core.store.columns import AmountColumn, StructColumn, TimeColumn, metadata, table_of
from saltgate.billing.metering.schemas import Receipt, Speculation, Timings, Trace, UsageRecord
from saltgate.billing.prices.tables import prices

_UNINVOICED = column("invoice_id").is_(None)
_HAS_END_USER = column("end_user").is_not(None)


def _quantity_columns() -> list[Column[Any]]:
    return [
        Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
        Column("start", TimeColumn, primary_key=True),
        Column("billing_epoch", Integer, primary_key=True),
        Column("key_id", ForeignKey(api_keys.c.id), primary_key=True),
        Column("model", Text, primary_key=True),
        Column("tier", Text, primary_key=True),
        Column("price_id", ForeignKey(prices.c.id), primary_key=True),
        Column("meter", Text, primary_key=True),  # a name in METERS, or "request"
        Column("ttl", Text, primary_key=True),
        # Last in the key, so that rows which differ only in their member are read one after the other.
        Column("member", Text, primary_key=True, server_default=""),
        Column("quantity", BigInteger, nullable=False),
    ]


# On PostgreSQL it is partitioned by ranges of id.
usage_records = tenant_table_of(
    "usage_records",
    UsageRecord,
    Column("key_id", ForeignKey(api_keys.c.id), nullable=False),
    Column("price_id", ForeignKey(prices.c.id), nullable=False),
    Column("billing_epoch", Integer, nullable=False),
    Column("timings", StructColumn(Timings | None)),  # type: ignore[arg-type]
    Column("cache", StructColumn(CacheReport | None)),  # type: ignore[arg-type]
    Column("trace", StructColumn(Trace | None)),  # type: ignore[arg-type]
    Column("speculation", StructColumn(Speculation), nullable=False, server_default="{}"),
    # One end user's requests. A request without one adds nothing to it.
    Index(None, "tenant_id", "end_user", "id", postgresql_where=_HAS_END_USER, sqlite_where=_HAS_END_USER),
    noun="request",
)

# Rollups hold counts and a price's id, never money. Integers add up exactly in any database, and a
# price never changes, so the cost can always be worked out again.
usage_rollups = Table(
    "usage_rollups",
    metadata,
    *_quantity_columns(),
    Column("invoice_id", Text),  # set once its epoch is closed, so it is on one invoice at most
    Index(None, "start"),  # a period's usage over all tenants
    Index(None, "tenant_id", "start", postgresql_where=_UNINVOICED, sqlite_where=_UNINVOICED),  # a draft's
)

# What deleted records came to. It is added up from them and never copied from the rollups, which it checks.
pruned_usage = Table(
    "pruned_usage",
    metadata,
    *_quantity_columns(),
    Index(None, "start"),  # whether a period has lost any records
)

# What a partition's records come to, until it is dropped and that is added to `pruned_usage`.
partition_sums = Table(
    "partition_sums",
    metadata,
    Column("partition_name", Text, primary_key=True),
    *(Column(one.name, one.type, primary_key=one.primary_key, nullable=False) for one in pruned_usage.c),
)

summed_partitions = Table(
    "summed_partitions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("admitted_before", TimeColumn, nullable=False),
    Column("summed_to", Text, nullable=False),
    Column("later_ids", JSON, nullable=False),
    Column("is_finished", Boolean, nullable=False),
)

pruning = Table(
    "pruning",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("horizon", TimeColumn),
)

monthly_spending = Table(
    "monthly_spending",
    metadata,
    Column("month", Text, primary_key=True),
    Column("owner_id", Text, primary_key=True),  # a tenant or a key
    Column("spent", AmountColumn, nullable=False),
)

receipts = table_of(
    "receipts",
    Receipt,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("key_hash", LargeBinary, primary_key=True),
    Index(None, "expires_at"),  # those that are due to be deleted
)
