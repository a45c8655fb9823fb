"""Keeps a request that was running or spooled when its tenant was erased from storing any content."""

from datetime import datetime

from sqlalchemy import select

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.content.batches.tables import batches
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction


async def is_erased(tx: Transaction, tenant_id: str, began_at: datetime, *, is_batch: bool) -> bool:
    """Whether the tenant was erased after the request, or its batch, began.

    Ask with the tenant locked, or after inserting a row that refers to it. An erasure waits for either.
    """
    erased_at = await tx.connection.scalar(select(tenants.c.erased_at).where(tenants.c.id == tenant_id))
    if erased_at is None:
        return False
    if is_batch and began_at > erased_at:  # a worker starts lines until it hears that their batch is gone
        later = select(batches.c.id).where(batches.c.tenant_id == tenant_id, batches.c.created_at > erased_at)
        return await tx.connection.scalar(later.limit(1)) is None
    return bool(began_at <= erased_at)


async def wait_for_writers(database: Database, tenant_id: str) -> None:
    """Wait for whoever is storing something of the tenant's, and may not have seen its latest change."""
    async with database.write() as tx:
        await tx.connection.execute(select(tenants.c.id).where(tenants.c.id == tenant_id).with_for_update())
