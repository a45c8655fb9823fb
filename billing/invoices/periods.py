"""A row for each tenant, which says how far its months are closed and is the lock on its invoicing.

Recording usage locks the tenant's own row instead, so it does not wait while an invoice is worked out.
Whoever needs both takes this one first.
"""

from datetime import datetime

from sqlalchemy import Column, Executable, ForeignKey, Table, func, select

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import TimeColumn, metadata
from saltgate.billing.core.store.transaction import Insert, Transaction

closed_periods = Table(
    "books",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("closed_until", TimeColumn, nullable=False),
)


async def lock_invoicing(tx: Transaction, tenant_id: str) -> datetime:
    """Lock the tenant's invoicing, and return the end of its last closed month, or its creation time."""
    row = {"tenant_id": tenant_id, "closed_until": (await get_tenant(tx, tenant_id)).created_at}
    closed_until: datetime = await tx.scalar_one(tx.upsert(closed_periods, _touch), row)
    return closed_until


def _touch(insert: Insert) -> Executable:
    column = closed_periods.c.closed_until
    return insert.on_conflict_do_update(index_elements=["tenant_id"], set_={column: column}).returning(column)


async def mark_closed(tx: Transaction, tenant_id: str, until: datetime) -> None:
    await tx.update(closed_periods, closed_periods.c.tenant_id == tenant_id, closed_until=until)


async def tenants_not_closed_until(tx: Transaction, moment: datetime) -> list[str]:
    behind = func.coalesce(closed_periods.c.closed_until, tenants.c.created_at) < moment
    query = select(tenants.c.id).outerjoin(closed_periods).where(behind).order_by(tenants.c.id)
    return list(await tx.connection.scalars(query))
