from collections.abc import Iterable

from sqlalchemy import ColumnElement, Table, select

from billing.accounts.schemas import ApiKey, Caller, Tenant
from billing.accounts.tables import admin_keys, api_keys, tenants
from billing.ids import new_id
from billing.store.installation import next_revision
from billing.store.transaction import Page, PageRequest, Transaction, matching


async def add_tenant(tx: Transaction, tenant: Tenant) -> None:
    await tx.add(tenants, tenant, billing_epoch=0)


async def get_tenant(tx: Transaction, tenant_id: str) -> Tenant:
    return await tx.get(tenants, Tenant, tenant_id)


async def of_tenant(tx: Transaction, table: Table, tenant_id: str | None) -> list[ColumnElement[bool]]:
    """The filter for one tenant's rows, or for everyone's. A mistyped id is an error, not an empty list."""
    return [] if tenant_id is None else [table.c.tenant_id == (await get_tenant(tx, tenant_id)).id]


async def list_tenants(tx: Transaction, page: PageRequest, *, name: str | None = None) -> Page[Tenant]:
    return await tx.page(tenants, Tenant, page, *matching(tenants, name=name))


async def lock_tenants(tx: Transaction, tenant_ids: Iterable[str]) -> dict[str, int]:
    """Hold the tenants' balances and billing epochs still until commit, and return the epochs."""
    # In order of id, so that two transactions cannot each wait for the other.
    query = (
        select(tenants.c.id, tenants.c.billing_epoch)
        .where(tenants.c.id.in_(tenant_ids))
        .order_by(tenants.c.id)
    )
    rows = await tx.connection.execute(query.with_for_update(key_share=True))
    return {row.id: row.billing_epoch for row in rows}


async def add_key(tx: Transaction, key: ApiKey, secret_hash: bytes) -> None:
    await tx.add(api_keys, key, secret_hash=secret_hash, revision=await next_revision(tx))


async def get_key(tx: Transaction, key_id: str) -> ApiKey:
    return await tx.get(api_keys, ApiKey, key_id)


async def list_keys(tx: Transaction, tenant_id: str, page: PageRequest) -> Page[ApiKey]:
    return await tx.page(api_keys, ApiKey, page, *await of_tenant(tx, api_keys, tenant_id))


async def mark_revoked(tx: Transaction, key_id: str) -> None:
    live = api_keys.update().where(api_keys.c.id == key_id, api_keys.c.revoked_at.is_(None))
    await tx.connection.execute(live.values(revoked_at=tx.now, revision=await next_revision(tx)))


async def callers_changed_since(tx: Transaction, revision: int) -> dict[bytes, Caller | None]:
    """By the hash of their secret. A revoked key has no caller."""
    query = select(api_keys, tenants.c.currency).join(tenants).where(api_keys.c.revision > revision)
    return {
        key.secret_hash: None if key.revoked_at else Caller(key.tenant_id, key.id, key.currency)
        for key in await tx.connection.execute(query)
    }


async def admin_key_hash(tx: Transaction) -> bytes | None:
    found = await tx.connection.scalar(
        select(admin_keys.c.secret_hash).where(admin_keys.c.revoked_at.is_(None))
    )
    return bytes(found) if found else None


async def set_admin_key_hash(tx: Transaction, secret_hash: bytes) -> None:
    await next_revision(tx)
    live = admin_keys.c.revoked_at.is_(None)
    await tx.connection.execute(admin_keys.update().where(live).values(revoked_at=tx.now))
    await tx.connection.execute(
        admin_keys.insert().values(id=new_id("adm", tx.now), secret_hash=secret_hash, created_at=tx.now)
    )
