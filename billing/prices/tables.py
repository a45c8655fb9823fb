from sqlalchemy import BigInteger, Column, ForeignKey, Index

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.prices.schemas import Price

prices = table_of(
    "prices",
    Price,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    noun="price",
)
