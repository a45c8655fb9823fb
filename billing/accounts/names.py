from typing import NamedTuple, Self

from sqlalchemy import select

from billing.accounts.tables import api_keys, tenants
from billing.store.transaction import Transaction, matching


class Names(NamedTuple):
    """By id, as they are now."""

    tenants: dict[str, str]
    keys: dict[str, str]

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str | None) -> Self:
        queries = (
            select(tenants.c.id, tenants.c.name).where(*matching(tenants, id=tenant_id)),
            select(api_keys.c.id, api_keys.c.name).where(*matching(api_keys, tenant_id=tenant_id)),
        )
        return cls(*[{row.id: row.name for row in await tx.connection.execute(query)} for query in queries])
