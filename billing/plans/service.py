from typing import Any

from msgspec.structs import asdict, replace

from billing.accounts.limits import TenantLimits, changed, checked_limits
from billing.accounts.schemas import Tenant
from billing.aliases.service import refuse_allowed_aliases
from billing.audit.repository import audit
from billing.currencies import checked_payable
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_currency, checked_label, checked_percent
from billing.ids import new_id
from billing.plans import repository
from billing.plans.schemas import NewPlan, Plan, PlanChange
from billing.plans.tables import plans
from billing.store.transaction import Transaction


async def create_plan(tx: Transaction, new: NewPlan) -> Plan:
    await refuse_allowed_aliases(tx, new.limits)
    given: dict[str, Any] = asdict(new) | {
        "currency": checked_currency(new.currency),
        "limits": new.limits or TenantLimits(),
    }
    plan = _checked(Plan(id=new_id("plan", tx.now), archived=False, created_at=tx.now, **given))
    checked_percent(plan.discount_percent, "discount_percent")
    for param in ("monthly_fee", "included_credit", "minimum_spend", "reservation_fee"):
        if amount := getattr(plan, param):
            checked_payable(amount, plan.currency, param)
    if plan.reservation_fee and not plan.reserved_tokens_per_minute:
        raise InvalidInputError(
            "'reservation_fee' needs 'reserved_tokens_per_minute'.", param="reservation_fee"
        )
    await tx.add(plans, plan)
    await audit(tx, "plan.create", None, plan.id, new)
    return plan


async def update_plan(tx: Transaction, plan_id: str, change: PlanChange) -> Plan:
    await refuse_allowed_aliases(tx, change.limits)
    await repository.lock_plan(tx, plan_id)
    plan = _checked(changed(await repository.get_plan(tx, plan_id), change))
    await repository.save_plan(tx, plan)
    await audit(tx, "plan.update", None, plan.id, change)
    return plan


async def having_joined(tx: Transaction, tenant: Tenant) -> Tenant:
    """With its copy of the terms of the plan that it names. Raises if it cannot join that."""
    if tenant.plan_id is None:
        return replace(tenant, plan_limits=TenantLimits(), reserved_tokens_per_minute=0)
    plan = await repository.get_plan(tx, tenant.plan_id)
    if plan.currency != tenant.currency:
        raise InvalidInputError(
            f"This plan is in {plan.currency}, but the tenant is billed in {tenant.currency}.",
            param="plan_id",
        )
    if plan.archived:
        raise ConflictError("This plan is archived, so no tenant can join it.", param="plan_id")
    return replace(
        tenant, plan_limits=plan.limits, reserved_tokens_per_minute=plan.reserved_tokens_per_minute
    )


def _checked(plan: Plan) -> Plan:
    return replace(plan, name=checked_label(plan.name, "name"), limits=checked_limits(plan.limits))
