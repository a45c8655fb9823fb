from datetime import datetime

from msgspec.structs import replace
from sqlalchemy import ColumnElement, and_

from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.invoices.numbering import Series, refuse_if_unconfirmed
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.schemas import CreditNote, Invoice, InvoiceSummary, UnpaidInvoice
from saltgate.billing.invoices.tables import credit_notes, document_numbers, invoices


async def get_invoice(
    tx: Transaction, invoice_id: str, *, tenant_id: str | None = None, drafts: bool = True
) -> Invoice:
    theirs = matching(invoices, tenant_id=tenant_id)
    shown = [] if drafts else [invoices.c.status != "draft"]
    return await tx.get(invoices, Invoice, invoice_id, *theirs, *shown)


async def get_invoice_locked(tx: Transaction, invoice_id: str) -> Invoice:
    await lock_invoicing(tx, (await get_invoice(tx, invoice_id)).tenant_id)
    return await get_invoice(tx, invoice_id)


async def get_document(tx: Transaction, id_or_number: str) -> Invoice | CreditNote:
    column = "id" if is_id(id_or_number) else "number"
    invoice = await tx.first(invoices, Invoice, invoices.c[column] == id_or_number)
    if found := invoice or await tx.first(credit_notes, CreditNote, credit_notes.c[column] == id_or_number):
        return found
    raise NotFoundError(f"There is no invoice or credit note with the id or number {id_or_number!r}.")


async def billed_so_far(tx: Transaction, tenant_id: str) -> list[InvoiceSummary]:
    """The tenant's invoices and drafts that are not void, newest first."""
    standing = invoices.c.tenant_id == tenant_id, invoices.c.status != "void"
    return await tx.all(invoices, InvoiceSummary, *standing)


async def unpaid_invoices(tx: Transaction, tenant_id: str | None) -> list[UnpaidInvoice]:
    return await tx.all(invoices, UnpaidInvoice, *matching(invoices, status="finalized", tenant_id=tenant_id))


async def change_state(tx: Transaction, invoice: Invoice, **changes: object) -> Invoice:
    await tx.update(invoices, invoices.c.id == invoice.id, **changes)
    return replace(invoice, **changes)


async def next_number(tx: Transaction, series: Series, prefix: str) -> str:
    """Take the series' next number, and lock it until commit: after the tenant, and before a revision."""
    await refuse_if_unconfirmed(tx, series)
    last = document_numbers.c.last
    bump = document_numbers.update().filter_by(series=series).values(last=last + 1).returning(last)
    return f"{prefix}{await tx.scalar_one(bump):06}"


async def get_credit_note(tx: Transaction, note_id: str, *, tenant_id: str | None = None) -> CreditNote:
    return await tx.get(credit_notes, CreditNote, note_id, *matching(credit_notes, tenant_id=tenant_id))


async def credit_notes_of(tx: Transaction, invoice: Invoice) -> list[CreditNote]:
    its = matching(credit_notes, tenant_id=invoice.tenant_id, invoice_id=invoice.id)
    return await tx.all(credit_notes, CreditNote, *its)


def is_overdue(moment: datetime) -> ColumnElement[bool]:
    return and_(invoices.c.status == "finalized", invoices.c.due_at <= moment)
