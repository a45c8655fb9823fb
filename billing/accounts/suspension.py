"""Suspending and resuming a tenant."""

from msgspec.structs import replace

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.schemas import SuspensionCause, Tenant
from saltgate.billing.core.store.transaction import Transaction


async def set_suspended(
    tx: Transaction, tenant_id: str, *, suspended: bool, cause: SuspensionCause = "operator"
) -> Tenant:
    """Suspend or resume a tenant. Doing it again changes nothing."""
    tenant = await repository.get_tenant_locked(tx, tenant_id)
    if tenant.suspension_cause != (new_cause := cause if suspended else None):
        since = (tenant.suspended_at or tx.now) if suspended else None
        tenant = replace(tenant, suspended_at=since, suspension_cause=new_cause)
        await repository.save_tenant(tx, tenant)
        await audit(tx, "tenant.suspend" if suspended else "tenant.resume", tenant.id, tenant.id)
    return tenant
