"""Invoices and credit notes, and what an operator may do with them."""

from typing import Any, cast, get_args

from saltgate.admin_ui.access import EVERYONE, OPERATOR_BILLING
from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import tenant_choice
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import drafts, issuing, repository
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.documents.service import document_content
from saltgate.billing.invoices.drafts import preview_invoice
from saltgate.billing.invoices.schemas import Invoice, NewInvoice, StatusFilter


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
        return visit.show("invoices.html", page=page, names=await NamesById.read(tx, visit.own_tenant_id))


@view("/invoices/{invoice_id}", EVERYONE)
async def show_invoice(visit: Visit, invoice_id: str) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, await _visible_invoice(visit, tx, invoice_id))


@view("/tenants/{tenant_id}/next-invoice", EVERYONE)
async def show_preview(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, await preview_invoice(tx, tenant_id))


@view("/invoices/{invoice_id}/pdf", EVERYONE)
async def download_invoice(visit: Visit, invoice_id: str) -> Page:
    return await visit.gateway.pdf(invoice_content(await _invoice(visit, invoice_id)))


@view("/credit-notes/{credit_note_id}/pdf", EVERYONE)
async def download_credit_note(visit: Visit, credit_note_id: str) -> Page:
    async with visit.read() as tx:
        note = await repository.get_credit_note(tx, credit_note_id, tenant_id=visit.own_tenant_id)
        document = await document_content(tx, note)
    return await visit.gateway.pdf(document)


async def _visible_invoice(visit: Visit, tx: Transaction, invoice_id: str) -> Invoice:
    return await repository.get_invoice(
        tx, invoice_id, tenant_id=visit.own_tenant_id, drafts=not visit.own_tenant_id
    )


async def _show(visit: Visit, tx: Transaction, invoice: Invoice) -> Page:
    notes, names = await repository.credit_notes_of(tx, invoice), await NamesById.read(tx, invoice.tenant_id)
    has_draft = any(one.status == "draft" for one in await repository.billed_so_far(tx, invoice.tenant_id))
    return visit.show(
        "invoice.html",
        has_draft=has_draft,
        invoice=invoice,
        document=invoice_content(invoice),
        credit_notes=notes,
        names=names,
    )


@form_view("/invoices/new", OPERATOR_BILLING)
async def draft(visit: Visit) -> Page:
    async with visit.read() as tx:
        names = await NamesById.read(tx, None)
    form = Form(
        "Draft an invoice",
        [
            tenant_choice(names.tenants, blank=""),
            Moment("until", "Up to", f"In {visit.zone.key}. Empty is all so far.", zone=visit.zone),
        ],
        submit="Create draft",
        back="/invoices",
        intro="Months are invoiced by themselves. A draft bills sooner, once you finalize it.",
        initial={"tenant_id": visit.tenant_filter},
    )
    return await visit.save(
        form,
        lambda tx: drafts.draft_invoice(tx, form.new(NewInvoice)),
        lambda invoice: visit.go(f"/invoices/{invoice.id}", "Draft created."),
    )


@form_view("/invoices/{invoice_id}/finalize", OPERATOR_BILLING)
async def finalize(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    total = exact_text(invoice.total, invoice.currency)
    intro = f"The draft of {total} for {invoice.buyer.name} gets the next number, and never changes again."
    form = _form(invoice, "Finalize the invoice", submit="Finalize", intro=intro)
    return await visit.save(form, lambda tx: issuing.finalize_invoice(tx, invoice.id), "Invoice finalized.")


@form_view("/invoices/{invoice_id}/discard", OPERATOR_BILLING)
async def discard(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    intro = "What it holds goes on the next invoice."
    form = _form(invoice, "Discard the draft", submit="Discard", intro=intro, is_dangerous=True)
    return await visit.save(
        form,
        lambda tx: drafts.discard_draft(tx, invoice.id),
        lambda _: visit.go("/invoices", "Draft discarded."),
    )


@form_view("/invoices/{invoice_id}/void", OPERATOR_BILLING)
async def void(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    intro = "What it billed goes on the next invoice. To forgive that, issue a credit note instead."
    form = _form(invoice, f"Void {invoice.number}", submit="Void invoice", intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: issuing.void_invoice(tx, invoice.id), "Invoice voided.")


async def _invoice(visit: Visit, invoice_id: str) -> Invoice:
    async with visit.read() as tx:
        return await _visible_invoice(visit, tx, invoice_id)


def _form(invoice: Invoice, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/invoices/{invoice.id}", **options)
