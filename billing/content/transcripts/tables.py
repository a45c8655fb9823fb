from sqlalchemy import BigInteger, Column, ForeignKey, Index, LargeBinary, Table, Text

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import TimeColumn, metadata

transcripts = Table(
    "transcripts",
    metadata,
    Column("id", Text, primary_key=True),  # its request's, whose record may be in a spool, or pruned
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("ended_at", TimeColumn, nullable=False),
    Column("expires_at", TimeColumn, nullable=False),  # under the retention at that time
    Column("bytes_so_far", BigInteger, nullable=False),  # a running total of the tenant's, with this one
    Column("content", LargeBinary, nullable=False),
    Index(None, "expires_at"),  # those that are due to be deleted
    Index(None, "tenant_id", "bytes_so_far"),  # a tenant's newest, and those past its quota
)
