from typing import Any

from msgspec.structs import asdict, replace

from billing.accounts import repository
from billing.accounts.limits import TenantLimits, changed, checked_limits
from billing.accounts.schemas import NewTenant, SuspensionCause, Tenant, TenantChange
from billing.aliases.service import refuse_allowed_aliases
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import (
    checked_currency,
    checked_label,
    checked_percent,
    optional_email,
    optional_label,
    optional_paragraph,
)
from billing.ids import new_id
from billing.plans.repository import lock_plan, subscribe
from billing.plans.service import having_joined
from billing.promotions.service import list_promotions
from billing.store.transaction import Transaction


async def create_tenant(tx: Transaction, new: NewTenant) -> Tenant:
    await refuse_allowed_aliases(tx, new.limits)
    given: dict[str, Any] = asdict(new) | {
        "currency": checked_currency(new.currency),
        "limits": new.limits or TenantLimits(),
    }
    tenant = Tenant(
        id=new_id("ten", tx.now),
        balance=Amount(),
        spent=Amount(),
        created_at=tx.now,
        suspended_at=None,
        cache_purged_at=None,
        **given,
    )
    await lock_plan(tx, new.plan_id)
    tenant = await having_joined(tx, _checked(tenant))
    await repository.add_tenant(tx, tenant)
    await subscribe(tx, tenant)
    await audit(tx, "tenant.create", tenant.id, tenant.id, new)
    return tenant


async def update_tenant(tx: Transaction, tenant_id: str, change: TenantChange) -> Tenant:
    await refuse_allowed_aliases(tx, change.limits)
    await lock_plan(tx, change.plan_id or None)
    before = await repository.get_tenant_locked(tx, tenant_id)
    tenant = _checked(changed(before, change))
    if (before.billing, tenant.billing) == ("postpaid", "prepaid"):
        await _check_owes_nothing(tx, tenant)
    if tenant.plan_id != before.plan_id:
        tenant = await having_joined(tx, tenant)
        await subscribe(tx, tenant)
    await repository.save_tenant(tx, tenant)
    await audit(tx, "tenant.update", tenant.id, tenant.id, change)
    return tenant


async def set_suspended(
    tx: Transaction, tenant_id: str, *, suspended: bool, cause: SuspensionCause = "operator"
) -> Tenant:
    """Doing it again changes nothing."""
    tenant = await repository.get_tenant_locked(tx, tenant_id)
    if tenant.suspension_cause != (new_cause := cause if suspended else None):
        since = (tenant.suspended_at or tx.now) if suspended else None
        tenant = replace(tenant, suspended_at=since, suspension_cause=new_cause)
        await repository.save_tenant(tx, tenant)
        await audit(tx, "tenant.suspend" if suspended else "tenant.resume", tenant.id, tenant.id)
    return tenant


async def _check_owes_nothing(tx: Transaction, tenant: Tenant) -> None:
    promotional = Amount.sum(one.remaining for one in await list_promotions(tx, tenant.id))
    if (owed := promotional - tenant.balance) > Amount():
        raise ConflictError(f"This tenant owes {owed}; credit it before it becomes prepaid.", param="billing")


def _checked(tenant: Tenant) -> Tenant:
    if tenant.billing == "prepaid" and tenant.credit_limit is not None:
        raise InvalidInputError(
            "A prepaid tenant has no 'credit_limit': it stops when its balance is 0.", param="credit_limit"
        )
    if tenant.low_balance is not None and tenant.spending_cap is None:
        raise InvalidInputError(
            "'low_balance' is for a tenant that is prepaid or has a 'credit_limit'.", param="low_balance"
        )
    return replace(
        tenant,
        name=checked_label(tenant.name, "name"),
        limits=checked_limits(tenant.limits),
        legal_name=optional_label(tenant.legal_name, "legal_name"),
        address=optional_paragraph(tenant.address, "address"),
        email=optional_email(tenant.email, "email"),
        tax_id=optional_label(tenant.tax_id, "tax_id"),
        tax_percent=tenant.tax_percent and checked_percent(tenant.tax_percent, "tax_percent"),
    )
