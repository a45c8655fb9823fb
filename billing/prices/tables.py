from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table, Text

from billing.accounts.tables import tenants
from billing.prices.schemas import Rates
from billing.prices.tiers import TierMultipliers
from billing.store.columns import StructColumn, TimeColumn, metadata

prices = Table(
    "prices",
    metadata,
    Column("id", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("currency", Text, nullable=False),
    Column("per_million", StructColumn(Rates), nullable=False),
    Column("min_cache_tokens", Integer, nullable=False),
    Column("implicit_ttl", Text),
    Column("tier_multipliers", StructColumn(TierMultipliers), nullable=False),
    Column("starter", Boolean, nullable=False),
    Column("effective_from", TimeColumn, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Column("withdrawn_at", TimeColumn),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    info={"noun": "price"},
)
