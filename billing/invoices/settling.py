"""Payments, credit notes and write-offs, which lower what remains of an invoice."""

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant, get_tenant_locked, lock_tenants
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import checked_payable, rounded
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_positive, optional_label
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.funds import Funds
from saltgate.billing.invoices.overdue import resume_if_settled
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.promotions import owed_by
from saltgate.billing.invoices.schemas import ISSUED, CreditNote, Invoice, NewCreditNote, NewPayment
from saltgate.billing.invoices.tables import credit_notes
from saltgate.billing.ledger.schemas import LedgerEntry, NewCredit, NewEntry, NewWriteOff
from saltgate.billing.ledger.service import add_credit, entries_of_kinds, made_before, post
from saltgate.billing.outbox.messages import enqueue


async def pay_invoice(tx: Transaction, invoice_id: str, new: NewPayment) -> Invoice:
    """Enter a payment that came another way than through Stripe."""
    invoice = await _issued(tx, invoice_id)
    given = optional_label(new.reference, "reference")
    reference = given and f"{invoice.number} {given}"  # one transfer may pay several invoices
    if reference and await made_before(tx, invoice.tenant_id, "payment", reference, new.amount):
        return invoice
    if invoice.status == "paid":
        if new != NewPayment():
            raise ConflictError(f"{invoice.number} is paid already; credit the tenant instead.")
        return invoice
    amount = invoice.amount_remaining if new.amount is None else new.amount
    checked_payable(amount, invoice.currency, "amount")
    await post(tx, invoice.tenant_id, NewEntry("payment", amount, reference))
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    await audit(tx, "invoice.pay", invoice.tenant_id, invoice.id, new)
    return await settle(tx, invoice, amount)


async def create_credit_note(tx: Transaction, invoice_id: str, new: NewCreditNote) -> CreditNote:
    reason, invoice = checked_label(new.reason, "reason"), await _issued(tx, invoice_id)
    earlier = await repository.credit_notes_of(tx, invoice)
    reference = optional_label(new.reference, "reference")
    for same in (note for note in earlier if reference and note.reference == reference):
        if new.amount not in (None, same.total):
            raise ConflictError(f"This reference was already used for {same.number}.", param="reference")
        return same
    credited = Amount.sum(note.total for note in earlier)
    if (left := invoice.total - credited) <= Amount():
        raise ConflictError(f"Nothing of {invoice.number} is left to credit.")
    total = left if new.amount is None else checked_payable(new.amount, invoice.currency, "amount")
    if total > left:
        raise InvalidInputError(f"Only {left} of {invoice.number} is left to credit.", param="amount")
    # Rounded as a running total, so that notes for all of an invoice return all of its tax.
    tax_so_far = invoice.tax.fraction * (credited + total).fraction / invoice.total.fraction
    tax = rounded(tax_so_far, invoice.currency) - Amount.sum(note.tax for note in earlier)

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
    )
    await tx.add(credit_notes, note)
    # What was written off was never paid, so the note takes its place and does not give it again.
    unpaid = max(min(total - invoice.amount_remaining, await _written_off_since(tx, invoice)), Amount())
    entries = NewEntry("credit_note", note.subtotal, number), NewEntry("credit_note_tax", tax, number)
    await post(tx, note.tenant_id, *entries, NewEntry("write_off", -unpaid, number))
    await settle(tx, invoice, total)
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    await audit(tx, "credit_note.create", invoice.tenant_id, note.id, new)
    return note


async def _written_off_since(tx: Transaction, invoice: Invoice) -> Amount:
    entries = await entries_of_kinds(tx, invoice.tenant_id, ["write_off"])
    return Amount.sum(one.change for one in entries if one.created_at >= invoice.period_start)


async def credit_tenant(tx: Transaction, tenant_id: str, new: NewCredit) -> LedgerEntry:
    await lock_invoicing(tx, tenant_id)
    entry = await add_credit(tx, tenant_id, new)
    await apply_funds(tx, tenant_id)
    return entry


async def write_off(tx: Transaction, tenant_id: str, new: NewWriteOff) -> LedgerEntry:
    """Give up a debt, at the operator's expense. It lowers the open invoices, but ends no suspension."""
    reference = checked_label(new.reference, "reference")
    await lock_invoicing(tx, tenant_id)
    tenant = await get_tenant_locked(tx, tenant_id)
    if earlier := await made_before(tx, tenant_id, "write_off", reference, new.amount):
        return earlier
    if not (owed := await owed_by(tx, tenant)):
        raise ConflictError("This tenant owes nothing, so there is nothing to write off.")
    amount = owed if new.amount is None else checked_positive(new.amount, "amount")
    if amount > owed:
        raise InvalidInputError(f"This tenant owes only {owed} {tenant.currency}.", param="amount")
    [entry] = await post(tx, tenant_id, NewEntry("write_off", amount, reference))
    await _lower_open_invoices(tx, tenant_id)
    await audit(tx, "debt.write_off", tenant_id, entry.id, NewWriteOff(reference, amount))
    return entry


async def settle(tx: Transaction, invoice: Invoice, amount: Amount) -> Invoice:
    """Apply `amount`, which is in the ledger, to a locked invoice. Any excess pays others."""
    lowered = await _lower_remaining(tx, invoice, amount)
    if await _lower_open_invoices(tx, invoice.tenant_id) or lowered.status != invoice.status:
        await resume_if_settled(tx, invoice.tenant_id)
    return lowered


async def apply_funds(tx: Transaction, tenant_id: str) -> None:
    """Pay open invoices from unspent money, oldest first. The caller holds `lock_invoicing`."""
    if await _lower_open_invoices(tx, tenant_id):
        await resume_if_settled(tx, tenant_id)


async def _lower_open_invoices(tx: Transaction, tenant_id: str) -> bool:
    """Pay open invoices from the tenant's funds, and return whether any was open."""
    billed = await repository.billed_so_far(tx, tenant_id)
    if not (unpaid := [one for one in reversed(billed) if one.status == "finalized"]):
        return False
    left = (await Funds.read(tx, tenant_id, billed)).payable((await get_tenant(tx, tenant_id)).currency)
    for one in unpaid:
        if left <= Amount():
            break
        await _lower_remaining(tx, await repository.get_invoice(tx, one.id), left)
        await enqueue(tx, "stripe_invoice", one.id, tenant_id)
        left -= one.amount_remaining
    return True


async def _lower_remaining(tx: Transaction, invoice: Invoice, amount: Amount) -> Invoice:
    if invoice.status != "finalized":
        return invoice
    if amount < invoice.amount_remaining:
        return await repository.change_state(tx, invoice, amount_remaining=invoice.amount_remaining - amount)
    return await repository.change_state(
        tx, invoice, amount_remaining=Amount(), status="paid", paid_at=tx.now
    )


async def _issued(tx: Transaction, invoice_id: str) -> Invoice:
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status not in ISSUED:
        raise ConflictError(
            f"{invoice.number} is void." if invoice.number else "This is a draft; finalize it first."
        )
    return invoice
