from sqlalchemy import BigInteger, Column, ForeignKey, Index

from saltgate.billing.accounts.tables import tenant_table_of, tenants
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.prices.schemas import Discount, Price

prices = table_of(
    "prices",
    Price,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    Index(None, "list_price_id", "model"),  # those that somebody set, of one model
    noun="price",
)

discounts = tenant_table_of(
    "discounts",
    Discount,
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
    noun="discount",
)
