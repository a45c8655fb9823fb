from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from saltgate.billing.accounts.tables import api_keys, tenant_table_of
from saltgate.billing.content.batches.schemas import StoredBatch, StoredFile
from saltgate.billing.core.store.columns import TimeColumn, metadata

files = tenant_table_of(
    "files",
    StoredFile,
    Column("size", BigInteger),
    Index(None, "expires_at"),  # those that are due to be deleted
    noun="file",
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", ForeignKey(files.c.id), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

batches = tenant_table_of(
    "batches",
    StoredBatch,
    Column("key_id", ForeignKey(api_keys.c.id), nullable=False),
    Column("worker_id", Text),
    Column("taken_until", TimeColumn),  # null once it has ended
    Index(None, "taken_until"),  # those that need a worker
    noun="batch",
)
IS_OPEN = batches.c.taken_until.is_not(None)

batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", ForeignKey(batches.c.id), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("custom_id", LargeBinary, nullable=False),  # as text, PostgreSQL would refuse a NUL
    Column("content", LargeBinary, nullable=False),  # its body, and then its result
    Column("failed", Boolean),  # null until it has a result
)
