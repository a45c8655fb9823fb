from datetime import timedelta

from msgspec.structs import replace

from billing.accounts.repository import get_tenant_locked, save_tenant
from billing.accounts.schemas import Tenant
from billing.audit.repository import audit
from billing.caching.repository import delete_leases_of
from billing.clock import from_milliseconds
from billing.store.transaction import Transaction


async def purge_cache(tx: Transaction, tenant_id: str) -> Tenant:
    tenant = await end_cache(tx, tenant_id)
    await audit(tx, "cache.purge", tenant.id, tenant.id)
    return tenant


async def end_cache(tx: Transaction, tenant_id: str) -> Tenant:
    """The tenant gets new salts, so nothing can reach what it had cached. Workers then have that deleted."""
    tenant = await get_tenant_locked(tx, tenant_id)
    after_the_last = from_milliseconds(tenant.cache_epoch) + timedelta(milliseconds=1)
    await save_tenant(tx, tenant := replace(tenant, cache_purged_at=max(tx.now, after_the_last)))
    await delete_leases_of(tx, tenant.id)
    return tenant
