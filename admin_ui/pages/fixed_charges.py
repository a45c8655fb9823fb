"""The forms for a tenant's one-off and recurring charges."""

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.forms.contracts import GIVE_BACK, REASON, contract_form, given_back, on_next_invoice
from saltgate.admin_ui.forms.fields import Choice, Count, Field, Moment, Money
from saltgate.admin_ui.forms.shared import new_reference, reference_field
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.accounts.contract_schemas import (
    Cancellation,
    FixedCharge,
    FixedChargeBalance,
    FixedChargeEnd,
    NewFixedCharge,
)
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.currencies import money_text
from saltgate.billing.invoices.contracts import fixed_charges


@form_view("/tenants/{tenant_id}/fixed-charges/new", OPERATOR_BILLING)
async def new_fixed_charge(visit: Visit, tenant_id: str) -> Page:
    tenant, zone = await visit.tenant(tenant_id), visit.zone
    fields = [
        Field("description", "Description", "As it appears on invoices.", required=True, is_wide=True),
        Choice(
            "kind", "Billed", options={"one_off": "Once", "recurring": "Each month, prorated"}, required=True
        ),
        Count("quantity", "Quantity", required=True),
        Money("unit_amount", "Unit amount", "Before tax.", required=True, unit=tenant.currency),
        reference_field("Such as the order's."),
        Moment("starts_at", "Date or start", f"In {zone.key}. Empty is now.", zone=zone),
        Moment("ends_at", "End", "Of a monthly charge. Empty is never.", zone=zone),
    ]
    form = contract_form(
        tenant, "New charge", fields, submit="Add charge", initial=new_reference() | {"quantity": 1}
    )

    def dates(one: FixedCharge) -> str:
        start, end = (at and f"{at.astimezone(zone):%Y-%m-%d %H:%M}" for at in (one.starts_at, one.ends_at))
        return f"dated {start}" if one.kind == "one_off" else f"from {start} until {end or 'it is ended'}"

    return await visit.save(
        form,
        lambda tx: fixed_charges.create_fixed_charge(tx, tenant_id, form.new(NewFixedCharge)),
        lambda one: f"{tenant.name} has a charge of {_terms(one)}, {dates(one)}.",
        confirm=lambda one: f"{tenant.name} will be billed {_terms(one)}, before tax, {dates(one)}.",
    )


@form_view("/fixed-charges/{charge_id}/end", OPERATOR_BILLING)
async def end_fixed_charge(visit: Visit, charge_id: str) -> Page:
    before, tenant = await _with_tenant(visit, charge_id)
    now, zone = visit.gateway.database.clock(), visit.zone
    fields = [
        Moment("ends_at", "End", f"In {zone.key}. It may be in the past. Empty is never.", zone=zone),
        Field("reason", "Reason", "For the audit log."),
    ]
    initial, what = (
        {"ends_at": before.ends_at or max(now, before.starts_at)},
        f"{tenant.name}'s charge of {_terms(before)}",
    )
    form = contract_form(
        tenant, "End a charge", fields, submit="Set end", intro=f"This is {what}.", initial=initial
    )

    def outcome(one: FixedChargeBalance) -> str:
        if one.ends_at is None:
            return f"{what} goes on with no end."
        end = f"{what} ends at {one.ends_at.astimezone(zone):%Y-%m-%d %H:%M}."
        return f"{end} {on_next_invoice(one)}" if one.ends_at <= now else end

    return await visit.save(
        form,
        lambda tx: fixed_charges.end_fixed_charge(
            tx, charge_id, form.new(FixedChargeEnd, ends_at=form.values["ends_at"])
        ),
        outcome,
        confirm=outcome,
    )


@form_view("/fixed-charges/{charge_id}/withdraw", OPERATOR_BILLING)
async def withdraw_fixed_charge(visit: Visit, charge_id: str) -> Page:
    before, tenant = await _with_tenant(visit, charge_id)
    what, fields = (
        f"{tenant.name}'s charge of {_terms(before)}",
        [REASON, GIVE_BACK] if before.billed else [REASON],
    )
    intro = f"This takes back {what}, from its start."
    form = contract_form(
        tenant, "Withdraw a charge", fields, submit="Withdraw", intro=intro, is_dangerous=True
    )
    return await visit.save(
        form,
        lambda tx: fixed_charges.withdraw_fixed_charge(tx, charge_id, form.new(Cancellation)),
        lambda one: f"{what} is withdrawn. {given_back(before, one)}",
        confirm=lambda one: f"{what} will be withdrawn. {given_back(before, one)}",
    )


async def _with_tenant(visit: Visit, charge_id: str) -> tuple[FixedChargeBalance, Tenant]:
    async with visit.read() as tx:
        charge = await fixed_charges.get_fixed_charge(tx, charge_id)
        return charge, await get_tenant(tx, charge.tenant_id)


def _terms(charge: FixedCharge) -> str:
    often = " a month" if charge.kind == "recurring" else ""
    return f"{money_text(charge.amount, charge.currency)}{often} for {charge.description}"
