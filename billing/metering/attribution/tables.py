"""Usage by end user and by tag. It is kept apart from the rollups, so that invoices never read it."""

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    column,
    literal_column,
)

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn, metadata

ANY_NAME = ""
"""In `attributed_usage`, the rows of all requests that have an end user, or that have any tag."""

COUNTS_REQUESTS = column("meter") == literal_column("'request'")  # a parameter would not match the index


def _kind_of_a_tenant() -> list[Column[str]]:
    return [
        Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
        Column("kind", Text, primary_key=True),
    ]


attributed_usage = Table(
    "attributed_usage",
    metadata,
    *_kind_of_a_tenant(),
    Column("name", Text, primary_key=True),
    Column("start", TimeColumn, primary_key=True),
    *(
        Column(name, Text, primary_key=True)
        for name in ("key_id", "model", "tier", "price_id", "meter", "ttl")
    ),
    Column("quantity", BigInteger, nullable=False),
    Column("cost", AmountColumn, nullable=False),  # all of it is in the row that counts the requests
    # Who spent most in a short range.
    Index(None, "tenant_id", "kind", "start", postgresql_where=COUNTS_REQUESTS, sqlite_where=COUNTS_REQUESTS),
)

attributed_spending = Table(
    "attributed_spending",
    metadata,
    *_kind_of_a_tenant(),
    Column("month", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("spent", AmountColumn, nullable=False),
    Column("weight", Double, nullable=False),  # `spent`, only to sort by: SQLite keeps an amount as text
    Index(None, "tenant_id", "kind", "month", "weight"),  # who spent most in a month
)

# How many names `attributed_spending` has. The check holds whatever a concurrent statement could not see.
name_counts = Table(
    "name_counts",
    metadata,
    *_kind_of_a_tenant(),
    Column("month", Text, primary_key=True),
    Column("names", Integer, nullable=False),
    Column("most", Integer, nullable=False),
    CheckConstraint("names <= most", name="ck_name_counts_names"),
)

# Keeps a request that was running or spooled when its end user was erased from bringing the name back.
erased_end_users = Table(
    "erased_end_users",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("erased_at", TimeColumn, primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
)
