from sqlalchemy import JSON, Column, ForeignKey, Integer, Table, Text, UniqueConstraint

from billing.pools.schemas import Status
from billing.store.columns import StructColumn, TimeColumn, metadata

pools = Table(
    "pools",
    metadata,
    Column("id", Text, primary_key=True),  # the served name
    Column("settings", JSON, nullable=False),
    Column("counts", JSON, nullable=False),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    Column("model", ForeignKey(pools.c.id), nullable=False),
    Column("number", Integer, nullable=False),
    Column("role", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("status", StructColumn(Status), nullable=False),
    Column("stopping_since", TimeColumn),
    Column("created_at", TimeColumn, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("info", JSON, nullable=False),
    UniqueConstraint("model", "number"),
    info={"noun": "replica"},
)
