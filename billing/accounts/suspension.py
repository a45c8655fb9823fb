"""Suspending and resuming a tenant."""

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.audit import Action, audit
from saltgate.billing.accounts.schemas import SuspensionCause, Tenant
from saltgate.billing.core.store.transaction import Transaction


class _Standing(Struct, frozen=True):
    suspension_cause: SuspensionCause | None


async def set_suspended(
    tx: Transaction, tenant_id: str, *, suspended: bool, cause: SuspensionCause = "operator"
) -> Tenant:
    """Suspend or resume a tenant. Doing it again changes nothing."""
    tenant = await repository.get_tenant_locked(tx, tenant_id)
    if tenant.suspension_cause != (new_cause := cause if suspended else None):
        before, after = _Standing(tenant.suspension_cause), _Standing(new_cause)
        since = (tenant.suspended_at or tx.now) if suspended else None
        tenant = replace(tenant, suspended_at=since, suspension_cause=new_cause)
        await repository.save_tenant(tx, tenant)
        action: Action = "tenant.suspend" if suspended else "tenant.resume"
        await audit(tx, action, tenant.id, tenant.id, after, before=before)
    return tenant
