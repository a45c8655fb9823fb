"""Creating and changing tenants, with the checks that involve their plans and debts."""

from typing import Any

from msgspec.structs import asdict, replace

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.aliases import refuse_allowed_aliases
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.limits import TenantLimits, checked_limits
from saltgate.billing.accounts.namesakes import warn_of_namesake
from saltgate.billing.accounts.plans import having_joined, lock_plan, subscribe
from saltgate.billing.accounts.schemas import NewTenant, Tenant, TenantChange
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core import fields
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.promotions import owed_by
from saltgate.billing.payments.schemas import checked_customer_id
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tables import prices


async def create_tenant(tx: Transaction, new: NewTenant) -> Tenant:
    await refuse_allowed_aliases(tx, new.limits)
    given: dict[str, Any] = asdict(new) | {
        "currency": fields.checked_currency(new.currency),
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
    await _refuse_taken_external_id(tx, tenant)
    await warn_of_namesake(tx, tenants, tenant.id, tenant.name)
    await _warn_of_unpriced_currency(tx, tenant.currency)
    await repository.add_tenant(tx, tenant)
    await subscribe(tx, tenant)
    await audit(tx, "tenant.create", tenant.id, tenant.id, new)
    return tenant


async def update_tenant(tx: Transaction, tenant_id: str, change: TenantChange) -> Tenant:
    await refuse_allowed_aliases(tx, change.limits)
    await lock_plan(tx, change.plan_id or None)
    before = await repository.get_tenant_locked(tx, tenant_id)
    tenant = _checked(fields.with_changes(before, change))
    if (before.billing, tenant.billing) == ("postpaid", "prepaid") and (owed := await owed_by(tx, tenant)):
        raise ConflictError(
            f"This tenant owes {money_text(owed, tenant.currency)}; credit it before it becomes prepaid.",
            param="billing",
        )
    if tenant.plan_id != before.plan_id:
        tenant = await having_joined(tx, tenant)
        await subscribe(tx, tenant)
    await _refuse_taken_external_id(tx, tenant)
    if tenant.name != before.name:
        await warn_of_namesake(tx, tenants, tenant.id, tenant.name)
    await repository.save_tenant(tx, tenant)
    await audit(tx, "tenant.update", tenant.id, tenant.id, change, before=before)
    return tenant


async def _refuse_taken_external_id(tx: Transaction, tenant: Tenant) -> None:
    if tenant.external_id is None:
        return
    await lock_installation(tx)  # so that of two tenants that take one id, the second sees the first
    holder = await repository.tenant_with_external_id(tx, tenant.external_id)
    if holder and holder.id != tenant.id:
        message = f"'external_id' is already that of {holder.name} ({holder.id})."
        raise ConflictError(message, param="external_id")


async def _warn_of_unpriced_currency(tx: Transaction, currency: str) -> None:
    listed = prices.c.currency == currency, prices.c.tenant_id.is_(None), prices.c.withdrawn_at.is_(None)
    if not await tx.all(prices, Price, *listed, prices.c.effective_from <= tx.now, limit=1):
        tx.warn(
            "unpriced_currency",
            f"No model has a list price in {currency}, so this tenant's requests are refused until you set "
            "one. Its currency cannot be changed later.",
        )


def _checked(tenant: Tenant) -> Tenant:
    if tenant.billing == "prepaid" and tenant.credit_limit is not None:
        raise InvalidInputError(
            "A prepaid tenant has no 'credit_limit': it stops when its balance is 0.", param="credit_limit"
        )
    if tenant.low_balance is not None and tenant.spending_cap is None:
        raise InvalidInputError.of("low_balance", "is for a tenant that is prepaid or has a 'credit_limit'.")
    return replace(
        tenant,
        name=fields.checked_label(tenant.name, "name"),
        limits=checked_limits(tenant.limits),
        legal_name=fields.optional_label(tenant.legal_name, "legal_name"),
        address=fields.optional_paragraph(tenant.address, "address"),
        email=fields.optional_email(tenant.email, "email"),
        tax_id=fields.optional_label(tenant.tax_id, "tax_id"),
        tax_percent=tenant.tax_percent and fields.checked_percent(tenant.tax_percent, "tax_percent"),
        purchase_order=fields.optional_label(tenant.purchase_order, "purchase_order"),
        external_id=fields.optional_label(tenant.external_id, "external_id"),
        stripe_customer_id=checked_customer_id(tenant.stripe_customer_id),
    )
