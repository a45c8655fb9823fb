from sqlalchemy import Column, ForeignKey, Table, Text

from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata

# A row is written before Stripe is asked, so that a customer whose id never arrived can be found by its age.
stripe_customers = Table(
    "stripe_customers",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("mode", Text, primary_key=True),  # "test" and "live" share no customers
    Column("asked_at", TimeColumn, nullable=False),
    Column("customer_id", Text),
    Column("former_ids", Text, nullable=False),  # separated by spaces
)

stripe_events = Table(
    "stripe_events",
    metadata,
    Column("id", Text, primary_key=True),
    Column("type", Text, nullable=False),
    Column("received_at", TimeColumn, nullable=False),
)
