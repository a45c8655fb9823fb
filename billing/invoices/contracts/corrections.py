"""Giving back what invoices billed for a commitment or a fixed charge."""

from collections.abc import AsyncIterator

from saltgate.billing.accounts.contract_schemas import Cancellation, Commitment, FixedCharge
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text, rounded
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.accruals import total_for
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.schemas import Invoice, NewCreditNote


async def give_back(tx: Transaction, source: Commitment | FixedCharge, how: Cancellation) -> list[str]:
    """Issue the credit notes that `how` asks for, and return the ids of their invoices."""
    await warn_of_invoices(tx, source)
    if not how.credit_note:
        return []
    credited = []
    async for invoice, amount in _invoices_with(tx, source):
        if invoice.status == "draft":
            continue
        with_tax = invoice.total.fraction / invoice.subtotal.fraction if invoice.subtotal else 1
        total = rounded(amount.fraction * with_tax, invoice.currency)
        left = invoice.total - Amount.sum(one.total for one in await repository.credit_notes_of(tx, invoice))
        if total > left:
            message = (
                f"{invoice.number} billed {money_text(total, invoice.currency)} for this, but less of it is "
                "left to credit. Give it back on the next invoice instead."
            )
            raise ConflictError(message, param="credit_note")
        await create_credit_note(tx, invoice.id, NewCreditNote(how.reason, total, reference=source.id))
        credited.append(invoice.id)
    if not credited:
        raise ConflictError("No invoice has billed this, so there is nothing to credit.", param="credit_note")
    return credited


async def warn_of_invoices(tx: Transaction, source: Commitment | FixedCharge) -> None:
    """Warn of a draft that keeps the old amount, and of a credit note that may have made the correction."""
    async for invoice, amount in _invoices_with(tx, source):
        billed = money_text(amount, invoice.currency)
        if invoice.status == "draft":
            advice = "Discard it and draft again, or a later invoice has the difference."
            tx.warn("on_a_draft", f"The draft {invoice.id} keeps the {billed} that it has for this. {advice}")
        notes = await repository.credit_notes_of(tx, invoice)
        if Amount.sum(one.total for one in notes):
            numbers = ", ".join(one.number for one in notes)
            risk = "If that was for this, the tenant gets it back twice."
            tx.warn(
                "credited_before",
                f"{invoice.number}, which billed {billed} for this, was credited by {numbers}. {risk}",
            )


async def _invoices_with(
    tx: Transaction, source: Commitment | FixedCharge
) -> AsyncIterator[tuple[Invoice, Amount]]:
    """The standing invoices and drafts that charge for the source, oldest first, and how much."""
    for invoice in reversed(await repository.billed_so_far(tx, source.tenant_id)):
        if (amount := total_for(source.id, invoice.accruals)) > Amount():
            yield await repository.get_invoice(tx, invoice.id), amount
