from datetime import datetime

from sqlalchemy import select

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.tables import usage_rollups


async def users_of(tx: Transaction, model: str, since: datetime) -> list[str]:
    """The names of the tenants that have used the model, in order."""
    used = select(usage_rollups.c.tenant_id).where(
        usage_rollups.c.model == model, usage_rollups.c.start >= since
    )
    names = await tx.connection.scalars(select(tenants.c.name).where(tenants.c.id.in_(used)))
    return sorted(names, key=str.casefold)
