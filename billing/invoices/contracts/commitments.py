"""Entering, correcting and cancelling commitments."""

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.contract_schemas import (
    Cancellation,
    Commitment,
    CommitmentBalance,
    CommitmentChange,
    NewCommitment,
)
from saltgate.billing.accounts.contracts import commitments, contract_of
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.currencies import checked_payable, money_text
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, with_changes
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.months import is_month_name, month_name_after
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.contracts.balances import Balances
from saltgate.billing.invoices.contracts.corrections import give_back, warn_of_invoices
from saltgate.billing.invoices.periods import lock_invoicing

_FURTHEST_START = 120  # months from now, either way


async def get_commitment(tx: Transaction, commitment_id: str) -> CommitmentBalance:
    commitment = await tx.get(commitments, Commitment, commitment_id)
    return (await Balances.read(tx, commitment.tenant_id)).of_commitment(commitment)


async def create_commitment(tx: Transaction, tenant_id: str, new: NewCommitment) -> CommitmentBalance:
    await lock_invoicing(tx, tenant_id)
    new = replace(
        new, first_month=(first := new.first_month or (await get_calendar(tx)).month_of(tx.now).name)
    )
    currency = (await get_tenant(tx, tenant_id)).currency
    commitment = Commitment(
        new_id("com", tx.now), tenant_id, currency, new.amount, first, new.months, tx.now, None, []
    )
    await _check(tx, commitment)
    await tx.add(commitments, commitment)
    await audit(tx, "commitment.create", tenant_id, commitment.id, new, name=_name(commitment))
    balance = await get_commitment(tx, commitment.id)
    if balance.unbilled:
        true_up = money_text(balance.unbilled, currency)
        tx.warn("term_is_over", f"This term is over, so the next invoice has a true-up of {true_up}.")
    return balance


async def update_commitment(
    tx: Transaction, commitment_id: str, change: CommitmentChange
) -> CommitmentBalance:
    change = replace(change, reason=checked_label(change.reason, "reason"))
    before = await _standing(tx, commitment_id)
    commitment = with_changes(before, change, "reason")
    if commitment == before:
        raise InvalidInputError("This changes nothing: give another amount, first month or number of months.")
    await _check(tx, commitment)
    await warn_of_invoices(tx, commitment)
    await tx.save(commitments, commitment)
    await audit(
        tx, "commitment.update", before.tenant_id, before.id, change, before=before, name=_name(commitment)
    )
    return await get_commitment(tx, commitment_id)


async def cancel_commitment(tx: Transaction, commitment_id: str, how: Cancellation) -> CommitmentBalance:
    """Take a commitment back whole, with any true-up that was billed."""
    how = replace(how, reason=checked_label(how.reason, "reason"))
    before = await _standing(tx, commitment_id)
    credited = await give_back(tx, before, how)
    await tx.save(commitments, replace(before, cancelled_at=tx.now, credited_invoice_ids=credited))
    await audit(tx, "commitment.cancel", before.tenant_id, before.id, how, name=_name(before))
    return await get_commitment(tx, commitment_id)


async def _standing(tx: Transaction, commitment_id: str) -> Commitment:
    """Lock a commitment's tenant, and return the commitment unless it is cancelled."""
    await lock_invoicing(tx, (await tx.get(commitments, Commitment, commitment_id)).tenant_id)
    commitment = await tx.get(commitments, Commitment, commitment_id)
    if commitment.cancelled_at:
        raise ConflictError("This commitment is cancelled already. Enter a new one in its place.")
    return commitment


async def _check(tx: Transaction, commitment: Commitment) -> None:
    checked_payable(commitment.amount, commitment.currency, "amount")
    first, this_month = commitment.first_month, (await get_calendar(tx)).month_of(tx.now).name
    earliest, latest = (
        month_name_after(this_month, months) for months in (-_FURTHEST_START, _FURTHEST_START)
    )
    if not is_month_name(first) or not earliest <= first <= latest:
        raise InvalidInputError.of(
            "first_month", f"must be a month from {earliest} to {latest}, not {first!r}."
        )
    for other in (await contract_of(tx, commitment.tenant_id)).commitments:
        overlaps = other.first_month <= commitment.last_month and first <= other.last_month
        if overlaps and other.id != commitment.id and not other.cancelled_at:
            message = f"This tenant has a commitment of {_name(other)}, and terms must not overlap."
            raise ConflictError(message, param="first_month")


def _name(commitment: Commitment) -> str:
    return f"{money_text(commitment.amount, commitment.currency)} for {commitment.term}"
