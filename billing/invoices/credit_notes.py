"""Credit notes, which take back revenue and tax, and the notes that cancel a mistaken one."""

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.contracts import forget_credit
from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import checked_payable, money_text, rounded
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, optional_label
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.funds import Source, net_settlements, standing_notes
from saltgate.billing.invoices.schemas import CreditNote, Invoice, NewCreditNote, Settlement
from saltgate.billing.invoices.settlements import settle, take_back
from saltgate.billing.invoices.settling import issued_invoice_locked
from saltgate.billing.invoices.tables import credit_notes
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment, enter_reversal, payments_of
from saltgate.billing.ledger.references import report_repeat
from saltgate.billing.ledger.schemas import NewEntry, NewReversal, Reversed
from saltgate.billing.ledger.service import post
from saltgate.billing.outbox.messages import notify


async def create_credit_note(tx: Transaction, invoice_id: str, new: NewCreditNote) -> CreditNote:
    reason, invoice = checked_label(new.reason, "reason"), await issued_invoice_locked(tx, invoice_id)
    earlier = standing_notes(await repository.credit_notes_of(tx, invoice))
    reference = optional_label(new.reference, "reference")
    for same in (note for note in earlier if reference and note.reference == reference):
        used_for = f"{same.number}, a credit note of {money_text(same.total, same.currency)}"
        report_repeat(tx, f"{used_for} for {invoice.number}", is_same=new.amount in (None, same.total))
        return same
    credited = Amount.sum(note.total for note in earlier)
    if (left := invoice.total - credited) <= Amount():
        raise ConflictError(f"Nothing of {invoice.number} is left to credit.")
    total = left if new.amount is None else checked_payable(new.amount, invoice.currency, "amount")
    if total > left:
        message = f"Only {money_text(left, invoice.currency)} of {invoice.number} is left to credit."
        raise InvalidInputError(message, param="amount")
    # Rounded as a running total, so that notes for all of an invoice return all of its tax.
    tax_so_far = invoice.tax.fraction * (credited + total).fraction / invoice.total.fraction
    tax = rounded(tax_so_far, invoice.currency) - Amount.sum(note.tax for note in earlier)
    note = await _issue(tx, invoice, total, tax, reason, reference=reference)
    await settle(tx, invoice, Source.of_note(note), await _replace_write_offs(tx, invoice, note))
    await audit(tx, "credit_note.create", invoice.tenant_id, note.id, replace(new, amount=total))
    return note


async def reverse_credit_note(tx: Transaction, note_id: str, new: NewReversal) -> CreditNote:
    """Cancel a credit note with one for the opposite amounts, so that both stay on file."""
    reason, note = checked_label(new.reason, "reason"), await repository.get_credit_note(tx, note_id)
    invoice = await repository.get_invoice_locked(tx, note.invoice_id)
    if note.reverses_id:
        raise ConflictError(f"{note.number} is itself a reversal. Issue a new credit note instead.")
    for other in await repository.credit_notes_of(tx, invoice):
        if other.reverses_id == note.id:
            raise ConflictError(f"{note.number} was already reversed, by {other.number}.")
    reversal = await _issue(tx, invoice, -note.total, -note.tax, reason, reverses_id=note.id)
    for replaced in await payments_of(tx, note.tenant_id, kind="write_off", reference=note.number):
        if replaced.stands and replaced.amount < Amount():
            await enter_reversal(tx, replaced, reason)
    await take_back(tx, note.tenant_id, note.id)
    if await forget_credit(tx, note.tenant_id, note.reference, invoice.id):
        tx.warn(
            "given_back_later",
            f"{note.number} gave back a withdrawn charge or a cancelled commitment. The next invoice does so "
            "instead. To bill it after all, enter it again.",
        )
    await audit(
        tx, "credit_note.reverse", note.tenant_id, note.id, Reversed(note.total, note.reference, reason)
    )
    return reversal


async def _issue(
    tx: Transaction,
    invoice: Invoice,
    total: Amount,
    tax: Amount,
    reason: str,
    *,
    reference: str | None = None,
    reverses_id: str | None = None,
) -> CreditNote:
    await lock_tenants(tx, [invoice.tenant_id])
    number = await repository.next_number(tx, "credit_note", (await get_settings(tx)).credit_note_prefix)
    note = CreditNote(
        id=new_id("cn", tx.now),
        tenant_id=invoice.tenant_id,
        invoice_id=invoice.id,
        number=number,
        reason=reason,
        reference=reference,
        currency=invoice.currency,
        subtotal=total - tax,
        tax=tax,
        total=total,
        created_at=tx.now,
        reverses_id=reverses_id,
    )
    await tx.add(credit_notes, note)
    entries = NewEntry("credit_note", note.subtotal, number), NewEntry("credit_note_tax", tax, number)
    await post(tx, note.tenant_id, *entries)
    await notify(tx, note.id, note.tenant_id)
    return note


async def _replace_write_offs(tx: Transaction, invoice: Invoice, note: CreditNote) -> list[Settlement]:
    """What was written off was never paid, so the note takes its place and does not give it again."""
    write_offs = await payments_of(tx, invoice.tenant_id, kind="write_off")
    since = Amount.sum(
        one.amount for one in write_offs if one.stands and one.created_at >= invoice.period_start
    )
    if (left := min(note.total - invoice.amount_remaining, since)) <= Amount():
        return []
    await enter_payment(tx, note.tenant_id, PaymentEntry("write_off", -left, note.number))
    replaced = []
    for one in net_settlements(invoice.settlements):
        if one.kind == "write_off":
            replaced.append(replace(one, amount=min(one.amount, left)).undone(tx.now))
            left += replaced[-1].amount
    return replaced
