"""Lists tenants and their keys, for work that is divided by tenant."""

from collections.abc import Sequence

from sqlalchemy import select

from saltgate.billing.accounts.tables import api_keys, tenants
from saltgate.billing.core.store.transaction import Transaction

_IDS_IN_A_QUERY = 5000


async def all_tenant_ids(tx: Transaction) -> list[str]:
    """In the order in which tenants are locked."""
    return list(await tx.connection.scalars(select(tenants.c.id).order_by(tenants.c.id)))


async def owner_ids(tx: Transaction, tenant_ids: Sequence[str]) -> list[str]:
    """The ids of these tenants and of their keys."""
    keys = select(api_keys.c.id).where(api_keys.c.tenant_id.in_(tenant_ids))
    return [*tenant_ids, *await tx.connection.scalars(keys)]


def in_parts(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + _IDS_IN_A_QUERY] for start in range(0, len(ids), _IDS_IN_A_QUERY)]
