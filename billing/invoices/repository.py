from datetime import datetime
from typing import Literal

from msgspec.structs import replace
from sqlalchemy import ColumnElement, and_

from billing.accounts.repository import of_tenant
from billing.errors import NotFoundError
from billing.ids import is_id
from billing.invoices.schemas import Billed, CreditNote, Invoice, StatusFilter, Unpaid
from billing.invoices.tables import credit_notes, document_numbers, invoices
from billing.ledger.books import lock_books
from billing.store.transaction import Page, PageRequest, Transaction, matching


async def get_invoice(
    tx: Transaction, invoice_id: str, *, tenant_id: str | None = None, drafts: bool = True
) -> Invoice:
    return await tx.get(
        invoices, Invoice, invoice_id, *matching(invoices, tenant_id=tenant_id), *_shown(drafts)
    )


async def get_invoice_locked(tx: Transaction, invoice_id: str) -> Invoice:
    await lock_books(tx, (await get_invoice(tx, invoice_id)).tenant_id)
    return await get_invoice(tx, invoice_id)


async def get_document(tx: Transaction, id_or_number: str) -> Invoice | CreditNote:
    column = "id" if is_id(id_or_number) else "number"
    for invoice in await tx.all(invoices, Invoice, invoices.c[column] == id_or_number):
        return invoice
    for note in await tx.all(credit_notes, CreditNote, credit_notes.c[column] == id_or_number):
        return note
    raise NotFoundError(f"There is no invoice or credit note with the id or number {id_or_number!r}.")


async def list_invoices(
    tx: Transaction,
    page: PageRequest,
    *,
    tenant_id: str | None = None,
    status: StatusFilter | None = None,
    drafts: bool = True,
) -> Page[Invoice]:
    in_status = [is_overdue(tx.now)] if status == "overdue" else matching(invoices, status=status)
    theirs = await of_tenant(tx, invoices, tenant_id)
    return await tx.page(invoices, Invoice, page, *theirs, *in_status, *_shown(drafts))


async def billed_so_far(tx: Transaction, tenant_id: str) -> list[Billed]:
    """Drafts too, but nothing that is void."""
    return await tx.all(invoices, Billed, invoices.c.tenant_id == tenant_id, invoices.c.status != "void")


async def unpaid_invoices(tx: Transaction, tenant_id: str | None) -> list[Unpaid]:
    return await tx.all(invoices, Unpaid, *matching(invoices, status="finalized", tenant_id=tenant_id))


async def change_state(tx: Transaction, invoice: Invoice, **changes: object) -> Invoice:
    await tx.connection.execute(invoices.update().where(invoices.c.id == invoice.id).values(changes))
    return replace(invoice, **changes)


async def delete_draft(tx: Transaction, invoice_id: str) -> None:
    await tx.connection.execute(invoices.delete().where(invoices.c.id == invoice_id))


async def next_number(tx: Transaction, series: Literal["invoice", "credit_note"], prefix: str) -> str:
    """It locks the series until commit. Take it after the tenant's lock, and before a revision."""
    last = document_numbers.c.last
    bump = document_numbers.update().filter_by(series=series).values(last=last + 1).returning(last)
    return f"{prefix}{(await tx.connection.execute(bump)).scalar_one():06}"


async def get_credit_note(tx: Transaction, note_id: str, *, tenant_id: str | None = None) -> CreditNote:
    return await tx.get(credit_notes, CreditNote, note_id, *matching(credit_notes, tenant_id=tenant_id))


async def list_credit_notes(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[CreditNote]:
    return await tx.page(credit_notes, CreditNote, page, *await of_tenant(tx, credit_notes, tenant_id))


async def credit_notes_of(tx: Transaction, invoice: Invoice) -> list[CreditNote]:
    its = matching(credit_notes, tenant_id=invoice.tenant_id, invoice_id=invoice.id)
    return await tx.all(credit_notes, CreditNote, *its)


def is_overdue(moment: datetime) -> ColumnElement[bool]:
    return and_(invoices.c.status == "finalized", invoices.c.due_at <= moment)


def _shown(drafts: bool) -> list[ColumnElement[bool]]:
    return [] if drafts else [invoices.c.status != "draft"]
