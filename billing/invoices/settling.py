"""Payments and credit notes, which lower what remains of an invoice."""

from billing.accounts.repository import get_tenant, lock_tenants
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.currencies import checked_payable, rounded
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_label, optional_label
from billing.ids import new_id
from billing.invoices import repository
from billing.invoices.funds import Funds
from billing.invoices.overdue import resume_if_settled
from billing.invoices.schemas import ISSUED, CreditNote, Invoice, NewCreditNote, NewPayment
from billing.invoices.tables import credit_notes
from billing.ledger.books import lock_books
from billing.ledger.repository import find_entry
from billing.ledger.schemas import LedgerEntry, Move, NewCredit
from billing.ledger.service import add_credit, post
from billing.outbox.repository import enqueue
from billing.settings.service import get_settings
from billing.store.transaction import Transaction


async def pay_invoice(tx: Transaction, invoice_id: str, new: NewPayment) -> Invoice:
    """For money that came another way than through Stripe."""
    invoice = await _issued(tx, invoice_id)
    given = optional_label(new.reference, "reference")
    reference = given and f"{invoice.number} {given}"  # one transfer may pay several invoices
    if reference and (earlier := await find_entry(tx, invoice.tenant_id, "payment", reference)):
        if new.amount not in (None, earlier.amount):
            raise ConflictError(
                f"This reference was already used for a payment of {earlier.amount}.", param="reference"
            )
        return invoice
    if invoice.status == "paid":
        if new != NewPayment():
            raise ConflictError(f"{invoice.number} is paid already; credit the tenant instead.")
        return invoice
    amount = invoice.amount_remaining if new.amount is None else new.amount
    await post(
        tx, invoice.tenant_id, Move("payment", checked_payable(amount, invoice.currency, "amount"), reference)
    )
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
    await post(
        tx, note.tenant_id, Move("credit_note", note.subtotal, number), Move("credit_note_tax", tax, number)
    )
    await settle(tx, invoice, total)
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    await audit(tx, "credit_note.create", invoice.tenant_id, note.id, new)
    return note


async def credit_tenant(tx: Transaction, tenant_id: str, new: NewCredit) -> LedgerEntry:
    await lock_books(tx, tenant_id)
    entry = await add_credit(tx, tenant_id, new)
    await apply_funds(tx, tenant_id)
    return entry


async def settle(tx: Transaction, invoice: Invoice, amount: Amount) -> Invoice:
    """The caller has locked the invoice, and has put `amount` in the ledger. Any excess pays others."""
    invoice = await _lower_remaining(tx, invoice, amount)
    await apply_funds(tx, invoice.tenant_id)
    return invoice


async def apply_funds(tx: Transaction, tenant_id: str) -> None:
    """Money that no invoice has taken pays the open ones, oldest first. The caller has locked the books."""
    billed = await repository.billed_so_far(tx, tenant_id)
    if not (unpaid := [one for one in reversed(billed) if one.status == "finalized"]):
        return
    left = (await Funds.read(tx, tenant_id, billed)).payable((await get_tenant(tx, tenant_id)).currency)
    for one in unpaid:
        if left <= Amount():
            break
        await _lower_remaining(tx, await repository.get_invoice(tx, one.id), left)
        await enqueue(tx, "stripe_invoice", one.id, tenant_id)
        left -= one.amount_remaining


async def _lower_remaining(tx: Transaction, invoice: Invoice, amount: Amount) -> Invoice:
    if invoice.status != "finalized":
        return invoice
    if amount < invoice.amount_remaining:
        return await repository.change_state(tx, invoice, amount_remaining=invoice.amount_remaining - amount)
    invoice = await repository.change_state(
        tx, invoice, amount_remaining=Amount(), status="paid", paid_at=tx.now
    )
    await resume_if_settled(tx, invoice.tenant_id)
    return invoice


async def _issued(tx: Transaction, invoice_id: str) -> Invoice:
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status not in ISSUED:
        raise ConflictError(
            f"{invoice.number} is void." if invoice.number else "This is a draft; finalize it first."
        )
    return invoice
