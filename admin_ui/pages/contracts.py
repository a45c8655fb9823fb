"""A tenant's contract, and the forms for its commitments."""

from saltgate.admin_ui.access import EVERYONE, OPERATOR_BILLING
from saltgate.admin_ui.forms.contracts import GIVE_BACK, REASON, contract_form, given_back, on_next_invoice
from saltgate.admin_ui.forms.fields import Count, Field, Money
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.contract_schemas import (
    Cancellation,
    Commitment,
    CommitmentBalance,
    CommitmentChange,
    NewCommitment,
)
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.currencies import money_text
from saltgate.billing.invoices.contracts import commitments
from saltgate.billing.invoices.contracts.balances import contract_balance


@view("/tenants/{tenant_id}/contract", EVERYONE)
async def show_contract(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant, contract = await get_tenant(tx, tenant_id), await contract_balance(tx, tenant_id)
        return visit.show("contract.html", tenant=tenant, contract=contract, calendar=await get_calendar(tx))


@form_view("/tenants/{tenant_id}/commitments/new", OPERATOR_BILLING)
async def new_commitment(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant, month = await get_tenant(tx, tenant_id), (await get_calendar(tx)).month_of(tx.now)
    intro = "Usage draws it down. What is left at the end of the term is billed on that month's invoice."
    initial = {"first_month": month.name, "months": 12}
    form = contract_form(
        tenant, "New commitment", _fields(tenant), submit="Add commitment", intro=intro, initial=initial
    )
    return await visit.save(
        form,
        lambda tx: commitments.create_commitment(tx, tenant_id, form.new(NewCommitment)),
        lambda one: f"{tenant.name} has committed to {_terms(one)}.",
        confirm=lambda one: f"{tenant.name} will commit to {_terms(one)}, before tax.",
    )


@form_view("/commitments/{commitment_id}/correct", OPERATOR_BILLING)
async def correct_commitment(visit: Visit, commitment_id: str) -> Page:
    before, tenant = await _with_tenant(visit, commitment_id)
    form = contract_form(
        tenant, "Correct a commitment", [*_fields(tenant), REASON], submit="Correct", initial=before
    )
    return await visit.save(
        form,
        lambda tx: commitments.update_commitment(tx, commitment_id, form.change(CommitmentChange)),
        lambda one: f"The commitment is now {_terms(one)}. {on_next_invoice(one)}",
        confirm=lambda one: (
            f"{tenant.name}'s commitment of {_terms(before)} will be {_terms(one)}. {on_next_invoice(one)}"
        ),
    )


@form_view("/commitments/{commitment_id}/cancel", OPERATOR_BILLING)
async def cancel_commitment(visit: Visit, commitment_id: str) -> Page:
    before, tenant = await _with_tenant(visit, commitment_id)
    what, fields = (
        f"{tenant.name}'s commitment of {_terms(before)}",
        [REASON, GIVE_BACK] if before.billed else [REASON],
    )
    intro = f"This takes back {what}, whole."
    form = contract_form(
        tenant, "Cancel a commitment", fields, submit="Cancel commitment", intro=intro, is_dangerous=True
    )
    return await visit.save(
        form,
        lambda tx: commitments.cancel_commitment(tx, commitment_id, form.new(Cancellation)),
        lambda one: f"{what} is cancelled. {given_back(before, one)}",
        confirm=lambda one: f"{what} will be cancelled. {given_back(before, one)}",
    )


async def _with_tenant(visit: Visit, commitment_id: str) -> tuple[CommitmentBalance, Tenant]:
    async with visit.read() as tx:
        commitment = await commitments.get_commitment(tx, commitment_id)
        return commitment, await get_tenant(tx, commitment.tenant_id)


def _fields(tenant: Tenant) -> list[Field]:
    return [
        Money("amount", "Amount", "For the whole term, before tax.", required=True, unit=tenant.currency),
        Field("first_month", "First month", "Such as 2027-01.", required=True),
        Count("months", "Months", required=True),
    ]


def _terms(commitment: Commitment) -> str:
    return f"{money_text(commitment.amount, commitment.currency)} for {commitment.term}"
