from sqlalchemy import Column, Integer, Table

from billing.settings.schemas import BillingSettings
from billing.store.columns import StructColumn, metadata

billing_settings = Table(
    "billing_settings",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("settings", StructColumn(BillingSettings), nullable=False),
)
