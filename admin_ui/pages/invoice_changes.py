"""Drafting, correcting, finalizing, discarding and voiding invoices."""

from typing import Any

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Field, Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import tenant_choice
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices import drafts, issuing, repository, review
from saltgate.billing.invoices.documents.content import period_text
from saltgate.billing.invoices.funds import standing_notes
from saltgate.billing.invoices.schemas import DraftChange, Invoice, NewInvoice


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

    async def create() -> Page:
        async with visit.change() as tx:
            invoice = await drafts.draft_invoice(tx, form.new(NewInvoice))
        notice = " ".join(one.message for one in tx.warnings) or f"Draft created: {_summary(invoice)}."
        return visit.go(f"/invoices/{invoice.id}", notice)

    return await visit.submit(form, create)


@view("/invoices/{invoice_id}/refresh", OPERATOR_BILLING, "POST")
async def refresh(visit: Visit, invoice_id: str) -> Page:
    async with visit.change() as tx:
        before = await repository.get_invoice_locked(tx, invoice_id)
        invoice = await review.refresh_draft(tx, invoice_id)
    notice = "The draft was up to date." if invoice == before else f"Draft refreshed: {_summary(invoice)}."
    return visit.go(f"/invoices/{invoice.id}", notice)


@form_view("/invoices/{invoice_id}/purchase-order", OPERATOR_BILLING)
async def correct_purchase_order(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    field = Field("purchase_order", "Purchase order", "For this draft only. Empty is none.", is_wide=True)
    intro = f"This is the draft of {_summary(invoice)}."
    form = _form(invoice, "Change the purchase order", [field], intro=intro, initial=invoice)
    return await visit.save(
        form,
        lambda tx: review.change_draft(tx, invoice.id, form.new(DraftChange, **form.values)),
        lambda changed: f"The draft's purchase order is {changed.purchase_order or 'none'}.",
    )


@form_view("/invoices/{invoice_id}/finalize", OPERATOR_BILLING)
async def finalize(visit: Visit, invoice_id: str) -> Page:
    """The draft's page puts the `revision` that it showed into the address."""
    invoice = await _invoice(visit, invoice_id)
    if invoice.number:
        return await _unchanged(visit, invoice, f"It was issued before, as {invoice.number}.")
    if visit.query.get("revision", str(invoice.revision)) != str(invoice.revision):
        return await _unchanged(
            visit, invoice, "This draft was changed after you opened it, so look at it again."
        )
    due = exact_text(invoice.amount_due, invoice.currency)
    intro = f"The draft of {_summary(invoice)} gets the next number, with {due} due, and never changes again."
    return await visit.save(
        _form(invoice, "Finalize the invoice", submit="Finalize", intro=intro),
        lambda tx: issuing.finalize_invoice(tx, invoice.id, revision=invoice.revision, as_drafted=True),
        lambda issued: f"Invoice finalized as {issued.number}: {_summary(issued)}.",
    )


@form_view("/invoices/{invoice_id}/discard", OPERATOR_BILLING)
async def discard(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    if invoice.number:
        return await _unchanged(visit, invoice, f"It has been issued as {invoice.number}, so it stays.")
    intro = f"The draft of {_summary(invoice)} is deleted. What it holds goes on the tenant's next invoice."
    notice = f"Draft discarded: {_summary(invoice)}."
    return await visit.save(
        _form(invoice, "Discard the draft", submit="Discard", intro=intro, is_dangerous=True),
        lambda tx: drafts.discard_draft(tx, invoice.id),
        lambda _: visit.go("/invoices", notice, tenant_id=invoice.tenant_id),
    )


@form_view("/invoices/{invoice_id}/void", OPERATOR_BILLING)
async def void(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    if invoice.status == "void":
        return await _unchanged(visit, invoice, f"{invoice.number} was void already.")
    if not invoice.number:
        return await _unchanged(visit, invoice, "This is a draft, so discard it instead.")
    async with visit.read() as tx:
        notes = standing_notes(await repository.credit_notes_of(tx, invoice))
    if notes:
        reason = f"{invoice.number} has credit notes, so reverse them first, or issue another for the rest."
        return await _unchanged(visit, invoice, reason)
    intro = (
        f"{invoice.number}, of {_summary(invoice)}, is cancelled for good. What it billed goes on the next "
        "invoice. To forgive that, issue a credit note instead."
    )
    if (paid := invoice.total - invoice.amount_remaining) > Amount():
        intro += f" The {exact_text(paid, invoice.currency)} that is settled returns to the tenant's balance."
    return await visit.save(
        _form(invoice, f"Void {invoice.number}", submit="Void invoice", intro=intro, is_dangerous=True),
        lambda tx: issuing.void_invoice(tx, invoice.id),
        f"{invoice.number} is void: {_summary(invoice)}.",
    )


def _summary(invoice: Invoice) -> str:
    return f"{exact_text(invoice.total, invoice.currency)} to {invoice.buyer.name} for {period_text(invoice)}"


async def _unchanged(visit: Visit, invoice: Invoice, reason: str) -> Page:
    """In place of a form that no longer applies, as when it is opened or sent from an older tab."""
    form = _form(invoice, "Nothing was done", submit="Show the invoice", intro=reason)

    async def show() -> Page:
        return visit.go(form.back, f"{reason} Nothing was done.")

    return await visit.submit(form, show)


async def _invoice(visit: Visit, invoice_id: str) -> Invoice:
    async with visit.read() as tx:
        return await repository.get_invoice(tx, invoice_id)


def _form(invoice: Invoice, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/invoices/{invoice.id}", **options)
