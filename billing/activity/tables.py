from sqlalchemy import BigInteger, Column, Index, Integer, Table, Text

from billing.activity.schemas import Counts
from billing.store.columns import StructColumn, TimeColumn, metadata

# In both tables a row has one writer, which replaces it whole. So workers never wait for one another,
# and a write whose outcome is unknown can be made again.
activity = Table(
    "activity",
    metadata,
    Column("start", TimeColumn, primary_key=True),
    Column("worker_id", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("counts", StructColumn(Counts), nullable=False),
)

refusals = Table(
    "refusals",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", Text),
    Column("key_id", Text),
    Column("route", Text, nullable=False),
    Column("status", Integer, nullable=False),
    Column("code", Text, nullable=False),
    Column("param", Text),
    Column("message", Text),
    Column("count", BigInteger, nullable=False),
    Column("created_at", TimeColumn, nullable=False),
    Index(None, "tenant_id", "id"),  # a page of one tenant's
)
