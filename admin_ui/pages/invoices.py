from typing import cast, get_args

from admin_ui.access import EVERYONE
from admin_ui.views import view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.documents.service import sheet_of
from billing.documents.sheet import invoice_sheet
from billing.invoices import repository
from billing.invoices.drafts import preview_invoice
from billing.invoices.schemas import Invoice, StatusFilter
from billing.store.transaction import Transaction


@view("/invoices", EVERYONE)
async def list_invoices(visit: Visit) -> Page:
    status = cast(StatusFilter | None, visit.chosen("status", get_args(StatusFilter)))
    async with visit.read() as tx:
        page = await repository.list_invoices(
            tx,
            visit.page_request,
            tenant_id=visit.tenant_filter,
            status=status,
            drafts=not visit.own_tenant_id,
        )
        return visit.show("invoices.html", page=page, names=await Names.read(tx, visit.own_tenant_id))


@view("/invoices/{invoice_id}", EVERYONE)
async def show_invoice(visit: Visit, invoice_id: str) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, await visible_invoice(visit, tx, invoice_id))


@view("/tenants/{tenant_id}/next-invoice", EVERYONE)
async def show_preview(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, await preview_invoice(tx, tenant_id))


@view("/invoices/{invoice_id}/pdf", EVERYONE)
async def download_invoice(visit: Visit, invoice_id: str) -> Page:
    async with visit.read() as tx:
        invoice = await visible_invoice(visit, tx, invoice_id)
    return await visit.gateway.pdf(invoice_sheet(invoice))


@view("/credit-notes/{credit_note_id}/pdf", EVERYONE)
async def download_credit_note(visit: Visit, credit_note_id: str) -> Page:
    async with visit.read() as tx:
        sheet = await sheet_of(
            tx, await repository.get_credit_note(tx, credit_note_id, tenant_id=visit.own_tenant_id)
        )
    return await visit.gateway.pdf(sheet)


async def visible_invoice(visit: Visit, tx: Transaction, invoice_id: str) -> Invoice:
    return await repository.get_invoice(
        tx, invoice_id, tenant_id=visit.own_tenant_id, drafts=not visit.own_tenant_id
    )


async def _show(visit: Visit, tx: Transaction, invoice: Invoice) -> Page:
    notes, names = await repository.credit_notes_of(tx, invoice), await Names.read(tx, invoice.tenant_id)
    has_draft = any(one.status == "draft" for one in await repository.billed_so_far(tx, invoice.tenant_id))
    return visit.show(
        "invoice.html",
        has_draft=has_draft,
        invoice=invoice,
        sheet=invoice_sheet(invoice),
        credit_notes=notes,
        names=names,
    )
