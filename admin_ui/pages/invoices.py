"""The list of invoices with its totals, and each invoice's page and PDF."""

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.invoice_filters import chosen_invoices
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import listing, repository
from saltgate.billing.invoices.documents.content import as_issued, invoice_content
from saltgate.billing.invoices.documents.service import document_content
from saltgate.billing.invoices.drafts import preview_invoice
from saltgate.billing.invoices.review import drift_of
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.waiting import count_drafts


@view("/invoices", EVERYONE)
async def list_invoices(visit: Visit) -> Page:
    wanted, lists_notes = chosen_invoices(visit), bool(visit.chosen("list", ["credit_notes"]))
    async with visit.read() as tx:
        fetch = listing.list_credit_notes if lists_notes else listing.list_invoices
        page, totals = await fetch(tx, visit.page_request, wanted), await listing.invoice_totals(tx, wanted)
        months, currencies = await listing.months_and_currencies(tx, visit.own_tenant_id)
        return visit.show(
            "invoices.html",
            page=page,
            totals=totals,
            wanted=wanted,
            lists_notes=lists_notes,
            months=_with_choice(months, wanted.month)[::-1],
            currencies=_with_choice(currencies, wanted.currency),
            calendar=await get_calendar(tx),
            draft_counts=None if visit.own_tenant_id else await count_drafts(tx, wanted.tenant_id),
            names=await NamesById.read(tx, visit.own_tenant_id),
        )


def _with_choice(options: set[str], chosen: str | None) -> list[str]:
    """The options in order. A link may name one that has no invoices, and its filter must still show."""
    return sorted(options | {chosen} if chosen else options)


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
    async with visit.read() as tx:
        invoice = await _visible_invoice(visit, tx, invoice_id)
    return await visit.gateway.pdf(
        invoice_content(as_issued(invoice) if visit.query.get("as_issued") else invoice)
    )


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
        drift=await drift_of(tx, invoice) if invoice.status == "draft" else None,
        invoice=invoice,
        document=invoice_content(invoice),
        credit_notes=notes,
        names=names,
    )
