"""Entering, ending and withdrawing one-off and recurring charges."""

from datetime import datetime, timedelta

from msgspec import UNSET
from msgspec.structs import asdict, replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.contract_schemas import (
    Cancellation,
    FixedCharge,
    FixedChargeBalance,
    FixedChargeEnd,
    NewFixedCharge,
)
from saltgate.billing.accounts.contracts import contract_of, fixed_charges
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.currencies import checked_payable, money_text
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_time, optional_label
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.contracts.balances import Balances
from saltgate.billing.invoices.contracts.corrections import give_back, warn_of_invoices
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.ledger.references import report_repeat

MOST_CHARGES = 1000  # of one tenant, since each invoice goes through them all
_FURTHEST_START = timedelta(days=3653)


async def get_fixed_charge(tx: Transaction, charge_id: str) -> FixedChargeBalance:
    charge = await tx.get(fixed_charges, FixedCharge, charge_id)
    return (await Balances.read(tx, charge.tenant_id)).of_fixed_charge(charge)


async def create_fixed_charge(tx: Transaction, tenant_id: str, new: NewFixedCharge) -> FixedChargeBalance:
    await lock_invoicing(tx, tenant_id)
    currency, others = (
        (await get_tenant(tx, tenant_id)).currency,
        (await contract_of(tx, tenant_id)).fixed_charges,
    )
    checked = _checked(new, currency, tx.now)
    charge = FixedCharge(
        id=new_id("fix", tx.now),
        tenant_id=tenant_id,
        currency=currency,
        created_at=tx.now,
        withdrawn_at=None,
        credited_invoice_ids=[],
        **asdict(checked),
    )
    for same in (one for one in others if charge.reference and one.reference == charge.reference):
        starts_then = not new.starts_at or charge.starts_at == same.starts_at
        is_same = _is_like(same, charge) and starts_then and not same.withdrawn_at
        report_repeat(tx, f"{same.description}, {money_text(same.amount, currency)}", is_same=is_same)
        return await get_fixed_charge(tx, same.id)
    if len(others) >= MOST_CHARGES:
        raise ConflictError(f"A tenant can have at most {MOST_CHARGES:,} fixed charges.")
    await tx.add(fixed_charges, charge)
    await audit(tx, "fixed_charge.create", tenant_id, charge.id, checked, name=charge.description)
    await _warn_of_likely_mistakes(tx, charge, others)
    return await get_fixed_charge(tx, charge.id)


async def end_fixed_charge(tx: Transaction, charge_id: str, end: FixedChargeEnd) -> FixedChargeBalance:
    """Set, move or remove a recurring charge's end. The next invoice gives back what was billed past it."""
    before = await _standing(tx, charge_id)
    ends_at = _checked_end(max(tx.now, before.starts_at) if end.ends_at is UNSET else end.ends_at, before)
    if end.ends_at is UNSET and before.ends_at and before.ends_at <= tx.now:
        raise ConflictError("This charge has ended already. To move its end, say when.", param="ends_at")
    if ends_at == before.ends_at:
        raise ConflictError("This changes nothing: that is the charge's end already.", param="ends_at")
    await tx.save(fixed_charges, replace(before, ends_at=ends_at))
    details = FixedChargeEnd(ends_at, optional_label(end.reason, "reason"))
    await audit(
        tx, "fixed_charge.end", before.tenant_id, before.id, details, before=before, name=before.description
    )
    if ends_at and ends_at < round_down(tx.now):
        await warn_of_invoices(tx, before)
    return await get_fixed_charge(tx, charge_id)


async def withdraw_fixed_charge(tx: Transaction, charge_id: str, how: Cancellation) -> FixedChargeBalance:
    """Take a charge back whole, with all that was billed of it."""
    how = replace(how, reason=checked_label(how.reason, "reason"))
    before = await _standing(tx, charge_id)
    credited = await give_back(tx, before, how)
    await tx.save(fixed_charges, replace(before, withdrawn_at=tx.now, credited_invoice_ids=credited))
    await audit(tx, "fixed_charge.withdraw", before.tenant_id, before.id, how, name=before.description)
    return await get_fixed_charge(tx, charge_id)


async def _standing(tx: Transaction, charge_id: str) -> FixedCharge:
    """Lock a charge's tenant, and return the charge unless it is withdrawn."""
    await lock_invoicing(tx, (await tx.get(fixed_charges, FixedCharge, charge_id)).tenant_id)
    charge = await tx.get(fixed_charges, FixedCharge, charge_id)
    if charge.withdrawn_at:
        raise ConflictError("This charge is withdrawn already. Enter a new one in its place.")
    return charge


def _checked(new: NewFixedCharge, currency: str, now: datetime) -> NewFixedCharge:
    start = round_down(checked_time(new.starts_at or now, "starts_at"))
    if abs(start - now) > _FURTHEST_START:
        raise InvalidInputError.of("starts_at", "must be within ten years of now.")
    new = replace(
        new,
        description=checked_label(new.description, "description"),
        unit_amount=checked_payable(new.unit_amount, currency, "unit_amount"),
        starts_at=start,
        reference=optional_label(new.reference, "reference"),
    )
    return replace(new, ends_at=new.ends_at and _checked_end(new.ends_at, new))


def _checked_end(moment: datetime | None, charge: NewFixedCharge | FixedCharge) -> datetime | None:
    if charge.kind == "one_off":
        raise InvalidInputError.of(
            "ends_at", "is for a recurring charge. A one-off one can only be withdrawn."
        )
    end = moment and round_down(checked_time(moment, "ends_at"))
    if end and charge.starts_at and end < charge.starts_at:
        raise InvalidInputError.of("ends_at", "must not be before the charge starts.")
    return end


def _is_like(one: FixedCharge, other: FixedCharge) -> bool:
    return (one.kind, one.description.casefold(), one.amount) == (
        other.kind,
        other.description.casefold(),
        other.amount,
    )


async def _warn_of_likely_mistakes(tx: Transaction, charge: FixedCharge, others: list[FixedCharge]) -> None:
    calendar = await get_calendar(tx)
    month = calendar.month_of(charge.starts_at)

    def coincides(other: FixedCharge) -> bool:
        if other.kind == "one_off":
            return calendar.month_of(other.starts_at) == month
        return other.ends_at is None or other.ends_at > charge.starts_at

    if any(_is_like(one, charge) and not one.withdrawn_at and coincides(one) for one in others):
        tx.warn(
            "similar_charge", f"This tenant has a charge for {charge.description} of the same amount already."
        )
    if month.end <= tx.now:
        since = "that month" if charge.kind == "one_off" else "each month since"
        amount = money_text(charge.amount, charge.currency)
        tx.warn(
            "starts_in_the_past",
            f"It starts in {month.name}, so the next invoice bills {amount} for {since}.",
        )
