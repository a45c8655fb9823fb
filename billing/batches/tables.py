from datetime import datetime

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from billing.accounts.tables import api_keys, tenants
from billing.batches.schemas import Problem, Status, Totals
from billing.store.columns import StructColumn, TimeColumn, metadata

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("purpose", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("size", BigInteger),
    Column("created_at", TimeColumn, nullable=False),
    Column("expires_at", TimeColumn, nullable=False),
    Column("batch_id", Text),
    Column("has_failures", Boolean, nullable=False),
    Index(None, "tenant_id", "id"),  # a page of one tenant's files
    Index(None, "expires_at"),  # those that are due to be deleted
    info={"noun": "file"},
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", ForeignKey(files.c.id), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("key_id", ForeignKey(api_keys.c.id), nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("input_file_id", Text, nullable=False),
    Column("labels", StructColumn(dict[str, str]), nullable=False),
    Column("output_seconds", Integer, nullable=False),
    Column("status", Text, nullable=False),
    Column("times", StructColumn(dict[Status, datetime]), nullable=False),
    Column("problems", StructColumn(list[Problem]), nullable=False),
    Column("totals", StructColumn(Totals), nullable=False),
    Column("reached", Integer, nullable=False),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("created_at", TimeColumn, nullable=False),
    Column("expires_at", TimeColumn, nullable=False),
    Column("worker_id", Text),
    Column("taken_until", TimeColumn),  # null once it has ended
    Index(None, "tenant_id", "id"),  # a page of one tenant's batches
    Index(None, "taken_until"),  # those that need a worker
    info={"noun": "batch"},
)

batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", ForeignKey(batches.c.id), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("custom_id", LargeBinary, nullable=False),  # as text, PostgreSQL would refuse a NUL
    Column("content", LargeBinary, nullable=False),  # its body, and then its result
    Column("failed", Boolean),  # null until it has a result
)
