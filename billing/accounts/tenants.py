from msgspec.structs import replace

from billing.accounts import repository
from billing.accounts.limits import TenantLimits, changed, checked_limits
from billing.accounts.schemas import NewTenant, Tenant, TenantChange
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_currency, checked_label
from billing.ids import new_id
from billing.store.transaction import Transaction


async def create_tenant(tx: Transaction, new: NewTenant) -> Tenant:
    tenant = Tenant(
        id=new_id("ten", tx.now),
        name=new.name,
        currency=checked_currency(new.currency),
        billing=new.billing,
        balance=Amount(),
        spent=Amount(),
        credit_limit=new.credit_limit,
        limits=new.limits or TenantLimits(),
        created_at=tx.now,
        suspended_at=None,
        cache_purged_at=None,
    )
    await repository.add_tenant(tx, tenant := _checked(tenant))
    await audit(tx, "tenant.create", tenant.id, tenant.id, new)
    return tenant


async def update_tenant(tx: Transaction, tenant_id: str, change: TenantChange) -> Tenant:
    tenant = _checked(changed(await repository.get_tenant_locked(tx, tenant_id), change))
    await repository.save_tenant(tx, tenant)
    await audit(tx, "tenant.update", tenant.id, tenant.id, change)
    return tenant


async def set_suspended(tx: Transaction, tenant_id: str, *, suspended: bool) -> Tenant:
    """Doing it again changes nothing."""
    tenant = await repository.get_tenant_locked(tx, tenant_id)
    if suspended != (tenant.suspended_at is not None):
        tenant = replace(tenant, suspended_at=tx.now if suspended else None)
        await repository.save_tenant(tx, tenant)
        await audit(tx, "tenant.suspend" if suspended else "tenant.resume", tenant.id, tenant.id)
    return tenant


def _checked(tenant: Tenant) -> Tenant:
    if tenant.billing == "prepaid" and tenant.credit_limit is not None:
        raise InvalidInputError(
            "A prepaid tenant has no 'credit_limit': it stops when its balance is 0.", param="credit_limit"
        )
    if tenant.billing == "prepaid" and tenant.balance < Amount():
        raise ConflictError(
            f"This tenant's balance is {tenant.balance}; credit it before it becomes prepaid.",
            param="billing",
        )
    return replace(tenant, name=checked_label(tenant.name, "name"), limits=checked_limits(tenant.limits))
