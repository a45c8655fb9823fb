"""Correcting a mistyped plan, for all the time that tenants have spent on it."""

import dataclasses

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict, replace

from saltgate.billing.accounts import plans
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.discount_bands import DiscountBands, DiscountMode
from saltgate.billing.accounts.limits import Quota
from saltgate.billing.accounts.plans import Plan, subscriptions
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Label, checked_label, with_changes
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.charges import ChargeInputs, charges_for
from saltgate.billing.invoices.inputs import read_inputs
from saltgate.billing.invoices.repository import billed_so_far
from saltgate.billing.metering.uninvoiced import Uninvoiced


class PlanCorrection(Struct, frozen=True, forbid_unknown_fields=True):
    """The amounts that a plan should have had from its start. Next invoices have the difference."""

    reason: Label
    monthly_fee: Amount | UnsetType = UNSET
    included_credit: Amount | UnsetType = UNSET
    discount_percent: Amount | UnsetType = UNSET
    discount_bands: DiscountBands | UnsetType = UNSET
    discount_mode: DiscountMode | UnsetType = UNSET
    minimum_spend: Amount | UnsetType = UNSET
    reserved_tokens_per_minute: Quota | UnsetType = UNSET
    reservation_fee: Amount | UnsetType = UNSET


class Adjustment(Struct, frozen=True):
    """What a tenant's next invoice adds, before tax, for time that was invoiced already."""

    tenant_id: str
    tenant_name: str
    amount: Amount


class CorrectedPlan(Plan, frozen=True):
    """`adjustments` has each tenant that is or was on the plan, the largest first."""

    adjustments: list[Adjustment] = field(default_factory=list)


async def correct_plan(tx: Transaction, plan_id: str, correction: PlanCorrection) -> CorrectedPlan:
    correction = replace(correction, reason=checked_label(correction.reason, "reason"))
    await plans.lock_plan(tx, plan_id)
    before = await plans.get_plan(tx, plan_id)
    if (plan := with_changes(before, correction, "reason")) == before:
        raise InvalidInputError("This changes nothing: give at least one amount that differs.")
    plans.check_amounts(tx, plan)
    members = {
        one.tenant_id
        for one in await tx.all(subscriptions, plans.Subscription, subscriptions.c.plan_id == plan.id)
    }
    adjustments = [await _adjustment(tx, tenant_id, plan) for tenant_id in sorted(members)]
    await plans.save_plan(tx, plan)
    await audit(tx, "plan.correct", None, plan.id, correction, before=before, currency=plan.currency)
    adjustments.sort(key=lambda one: -abs(one.amount.fraction))
    return CorrectedPlan(**asdict(plan), adjustments=adjustments)


async def _adjustment(tx: Transaction, tenant_id: str, corrected: Plan) -> Adjustment:
    billed = await billed_so_far(tx, tenant_id)
    until = max((one.period_end for one in billed), default=corrected.created_at)
    old = await read_inputs(tx, Uninvoiced(tenant_id, until), billed)
    history = [(one, corrected if plan.id == corrected.id else plan) for one, plan in old.subscriptions]
    change = _subtotal(dataclasses.replace(old, subscriptions=history)) - _subtotal(old)
    return Adjustment(tenant_id, old.tenant.name, change)


def _subtotal(inputs: ChargeInputs) -> Amount:
    return Amount.sum(line.amount for line in charges_for(inputs).lines if line.kind != "tax")
