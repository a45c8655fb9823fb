"""Which Stripe customer each tenant has, and which webhooks have come."""

from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Column, ForeignKey, Table, Text, select

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import TimeColumn, metadata
from saltgate.billing.core.store.transaction import Transaction, matching

# A row is written before Stripe is asked, so that a customer whose id never arrived can be found by its age.
stripe_customers = Table(
    "stripe_customers",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("mode", Text, primary_key=True),  # "test" and "live" share no customers
    Column("asked_at", TimeColumn, nullable=False),
    Column("customer_id", Text),
    # Other customers that may have its invoices: deleted ones, and those that the operator named.
    Column("former_ids", Text, nullable=False),  # each after a space
)

stripe_events = Table(
    "stripe_events",
    metadata,
    Column("id", Text, primary_key=True),
    Column("type", Text, nullable=False),
    Column("received_at", TimeColumn, nullable=False),
)


_EVENTS_KEPT_FOR = timedelta(days=31)  # an event can be sent again by hand for 30


class CustomerLink(NamedTuple):
    asked_at: datetime
    customer_id: str | None
    former_ids: str


async def find_link(tx: Transaction, tenant_id: str, mode: str) -> CustomerLink | None:
    query = select(*stripe_customers.c[CustomerLink._fields])
    rows = await tx.connection.execute(query.filter_by(tenant_id=tenant_id, mode=mode))
    return next((CustomerLink(*row) for row in rows), None)


async def begin_link(tx: Transaction, tenant_id: str, mode: str) -> None:
    await tx.add_new(stripe_customers, tenant_id=tenant_id, mode=mode, asked_at=tx.now, former_ids="")


async def remember_customer(tx: Transaction, tenant_id: str, mode: str, customer_id: str) -> None:
    """Note a customer that the operator named, so that its invoices are found after that name changes."""
    await begin_link(tx, tenant_id, mode)
    theirs, known = matching(stripe_customers, tenant_id=tenant_id, mode=mode), stripe_customers.c.former_ids
    is_new = ~(known + " ").contains(f" {customer_id} ", autoescape=True)
    await tx.update(stripe_customers, *theirs, is_new, former_ids=known + f" {customer_id}")


async def finish_link(tx: Transaction, tenant_id: str, mode: str, customer_id: str) -> str:
    """Store the tenant's customer and return its id, or that of another worker's if that was first."""
    theirs = matching(stripe_customers, tenant_id=tenant_id, mode=mode)
    column = stripe_customers.c.customer_id
    await tx.update(stripe_customers, *theirs, column.is_(None), customer_id=customer_id)
    return str(await tx.connection.scalar(select(column).where(*theirs)))


async def break_link(tx: Transaction, customer_id: str) -> None:
    former_ids = stripe_customers.c.former_ids + f" {customer_id}"
    its = stripe_customers.update().filter_by(customer_id=customer_id)
    await tx.connection.execute(its.values(customer_id=None, former_ids=former_ids, asked_at=tx.now))


async def delete_old_events(tx: Transaction) -> None:
    await tx.delete(stripe_events, stripe_events.c.received_at < tx.now - _EVENTS_KEPT_FOR)
