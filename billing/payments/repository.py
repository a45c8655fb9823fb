from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import select

from billing.payments.tables import stripe_customers, stripe_events
from billing.store.transaction import Transaction, matching, skip_existing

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
    row = {"tenant_id": tenant_id, "mode": mode, "asked_at": tx.now, "former_ids": ""}
    await tx.connection.execute(tx.upsert(stripe_customers, skip_existing), row)


async def finish_link(tx: Transaction, tenant_id: str, mode: str, customer_id: str) -> str:
    """Returns the customer that counts, which is another if another worker was first."""
    theirs, column = (
        matching(stripe_customers, tenant_id=tenant_id, mode=mode),
        stripe_customers.c.customer_id,
    )
    await tx.connection.execute(
        stripe_customers.update().where(*theirs, column.is_(None)).values(customer_id=customer_id)
    )
    return str(await tx.connection.scalar(select(column).where(*theirs)))


async def break_link(tx: Transaction, customer_id: str) -> None:
    former_ids = stripe_customers.c.former_ids + f" {customer_id}"
    its = stripe_customers.update().filter_by(customer_id=customer_id)
    await tx.connection.execute(its.values(customer_id=None, former_ids=former_ids, asked_at=tx.now))


async def add_event(tx: Transaction, event_id: str, event_type: str) -> bool:
    """False if it has come before."""
    row = {"id": event_id, "type": event_type, "received_at": tx.now}
    return bool(await tx.connection.scalar(tx.upsert(stripe_events, skip_existing), row))


async def delete_old_events(tx: Transaction) -> None:
    old = stripe_events.c.received_at < tx.now - _EVENTS_KEPT_FOR
    await tx.connection.execute(stripe_events.delete().where(old))
