"""A row for each tenant, which says how far its months are closed and is the lock on its invoices.

Recording usage locks the tenant's own row instead, so it does not wait while an invoice is worked out.
Whoever needs both takes this one first.
"""

from datetime import datetime

from sqlalchemy import Column, Executable, ForeignKey, Table, func, select

from billing.accounts.repository import get_tenant
from billing.accounts.tables import tenants
from billing.store.columns import TimeColumn, metadata
from billing.store.transaction import Insert, Transaction

books = Table(
    "books",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("closed_until", TimeColumn, nullable=False),
)


async def lock_books(tx: Transaction, tenant_id: str) -> datetime:
    """Returns the end of the last month that was closed, or else when the tenant was made."""
    row = {"tenant_id": tenant_id, "closed_until": (await get_tenant(tx, tenant_id)).created_at}
    closed_until: datetime = (await tx.connection.execute(tx.upsert(books, _touch), row)).scalar_one()
    return closed_until


def _touch(insert: Insert) -> Executable:
    unchanged = {"closed_until": books.c.closed_until}
    return insert.on_conflict_do_update(index_elements=["tenant_id"], set_=unchanged).returning(
        books.c.closed_until
    )


async def mark_closed(tx: Transaction, tenant_id: str, until: datetime) -> None:
    await tx.connection.execute(
        books.update().where(books.c.tenant_id == tenant_id).values(closed_until=until)
    )


async def tenants_not_closed_until(tx: Transaction, moment: datetime) -> list[str]:
    behind = func.coalesce(books.c.closed_until, tenants.c.created_at) < moment
    query = select(tenants.c.id).outerjoin(books).where(behind).order_by(tenants.c.id)
    return list(await tx.connection.scalars(query))
