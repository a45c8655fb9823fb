from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, FromQuery, JSONBody
from msgspec import UNSET

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.invoices import drafts, issuing, listing, repository, review
from saltgate.billing.invoices.listing import InvoiceTotals
from saltgate.billing.invoices.schemas import (
    CreditNote,
    DraftChange,
    Invoice,
    NewInvoice,
)
from saltgate.gateway.admin import documents
from saltgate.gateway.admin.invoice_filters import INVOICE_FILTERS, WantedInvoices
from saltgate.gateway.admin.scope import Db, IsOperator, TenantScope, Warnings
from saltgate.gateway.errors import missing_parameter
from saltgate.gateway.http.access import OPEN_WHEN_OVERDUE
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


class ChangedInvoice(Invoice, frozen=True, kw_only=True):
    """An invoice, with `warnings` if the change is a likely mistake, or was none."""

    warnings: Warnings = UNSET


@get("/invoices", dependencies=INVOICE_FILTERS)
async def list_invoices(db: Db, page: InjectedPage, wanted: WantedInvoices) -> Page[Invoice]:
    """List invoices. Only the operator sees drafts."""
    return await db.read(listing.list_invoices, page, wanted)


@get("/invoices/totals", dependencies=INVOICE_FILTERS)
async def get_invoice_totals(services: InjectedServices, wanted: WantedInvoices) -> list[InvoiceTotals]:
    """Add up all the invoices and credit notes that match, in each currency."""
    async with services.database.snapshot() as tx:
        return await listing.invoice_totals(tx, wanted)


@get("/invoices/preview")
async def preview_invoice(services: InjectedServices, tenant_scope: TenantScope) -> Invoice:
    """Show what a draft would hold now, and store nothing."""
    if tenant_scope is None:
        raise missing_parameter("tenant_id")
    async with services.database.snapshot() as tx:
        return await drafts.preview_invoice(tx, tenant_scope)


@get("/invoices/{invoice_id:str}")
async def get_invoice(
    db: Db, tenant_scope: TenantScope, is_operator: IsOperator, invoice_id: FromPath[str]
) -> Invoice:
    return await db.read(repository.get_invoice, invoice_id, tenant_id=tenant_scope, drafts=is_operator)


@get("/credit-notes", dependencies=INVOICE_FILTERS)
async def list_credit_notes(db: Db, page: InjectedPage, wanted: WantedInvoices) -> Page[CreditNote]:
    """List credit notes. Each has its own month of issue, and goes with its invoice in other filters."""
    return await db.read(listing.list_credit_notes, page, wanted)


@get("/credit-notes/{credit_note_id:str}")
async def get_credit_note(db: Db, tenant_scope: TenantScope, credit_note_id: FromPath[str]) -> CreditNote:
    return await db.read(repository.get_credit_note, credit_note_id, tenant_id=tenant_scope)


@post("/invoices")
async def draft_invoice(db: Db, data: JSONBody[NewInvoice]) -> ChangedInvoice:
    """Draft an invoice of what is unbilled. If nothing is new since the last draft, refresh that one."""
    return await db.change_with_warnings(ChangedInvoice, drafts.draft_invoice, data)


@patch("/invoices/{invoice_id:str}")
async def change_draft(db: Db, invoice_id: FromPath[str], data: JSONBody[DraftChange]) -> Invoice:
    return await db.change(review.change_draft, invoice_id, data)


@post("/invoices/{invoice_id:str}/refresh", status_code=200)
async def refresh_draft(db: Db, invoice_id: FromPath[str]) -> Invoice:
    """Give a draft today's names, addresses, tax and balance. Its other lines stay."""
    return await db.change(review.refresh_draft, invoice_id)


@delete("/invoices/{invoice_id:str}")
async def discard_draft(db: Db, invoice_id: FromPath[str]) -> None:
    """Delete a draft. What it held goes on the next invoice."""
    await db.change(drafts.discard_draft, invoice_id)


@post("/invoices/{invoice_id:str}/finalize", status_code=200)
async def finalize_invoice(
    db: Db,
    invoice_id: FromPath[str],
    revision: FromQuery[int | None] = None,
    as_drafted: FromQuery[bool] = False,
) -> ChangedInvoice:
    """Issue a draft just as it reads, with the next number.

    It gets a 409 if it is not at `revision`, or is out of date. `as_drafted` accepts old names and tax.
    """
    return await db.change_with_warnings(
        ChangedInvoice, issuing.finalize_invoice, invoice_id, revision=revision, as_drafted=as_drafted
    )


@post("/invoices/{invoice_id:str}/void", status_code=200)
async def void_invoice(db: Db, invoice_id: FromPath[str]) -> ChangedInvoice:
    """Void an invoice. What it billed goes on the next one; to forgive that, issue a credit note instead."""
    return await db.change_with_warnings(ChangedInvoice, issuing.void_invoice, invoice_id)


account_router = Router(
    "/",
    route_handlers=[
        list_invoices,
        get_invoice_totals,
        preview_invoice,
        get_invoice,
        list_credit_notes,
        get_credit_note,
        documents.router,
    ],
    opt=OPEN_WHEN_OVERDUE,
    tags=["Invoices"],
)
operator_router = Router(
    "/",
    route_handlers=[
        *(account_router, draft_invoice, change_draft, refresh_draft, discard_draft, finalize_invoice),
        void_invoice,
    ],
    tags=["Invoices"],
)
