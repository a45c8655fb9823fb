from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.invoices import drafts, issuing, repository, settling
from saltgate.billing.invoices.schemas import (
    CreditNote,
    Invoice,
    NewCreditNote,
    NewInvoice,
    NewPayment,
    StatusFilter,
)
from saltgate.gateway.admin import documents
from saltgate.gateway.admin.scope import Db, IsOperator, TenantScope
from saltgate.gateway.errors import missing_parameter
from saltgate.gateway.http.access import OPEN_WHEN_OVERDUE
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


@get("/invoices")
async def list_invoices(
    db: Db,
    page: InjectedPage,
    tenant_scope: TenantScope,
    is_operator: IsOperator,
    status: FromQuery[StatusFilter | None] = None,
) -> Page[Invoice]:
    """List invoices. Only the operator sees drafts."""
    return await db.read(
        repository.list_invoices, page, tenant_id=tenant_scope, status=status, drafts=is_operator
    )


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


@get("/credit-notes")
async def list_credit_notes(db: Db, page: InjectedPage, tenant_scope: TenantScope) -> Page[CreditNote]:
    return await db.read(repository.list_credit_notes, page, tenant_id=tenant_scope)


@get("/credit-notes/{credit_note_id:str}")
async def get_credit_note(db: Db, tenant_scope: TenantScope, credit_note_id: FromPath[str]) -> CreditNote:
    return await db.read(repository.get_credit_note, credit_note_id, tenant_id=tenant_scope)


@post("/invoices")
async def draft_invoice(db: Db, data: JSONBody[NewInvoice]) -> Invoice:
    """Draft an invoice of what is unbilled. If nothing is new since the last draft, return that one."""
    return await db.change(drafts.draft_invoice, data)


@delete("/invoices/{invoice_id:str}")
async def discard_draft(db: Db, invoice_id: FromPath[str]) -> None:
    """Delete a draft. What it held goes on the next invoice."""
    await db.change(drafts.discard_draft, invoice_id)


@post("/invoices/{invoice_id:str}/finalize", status_code=200)
async def finalize_invoice(db: Db, invoice_id: FromPath[str]) -> Invoice:
    """Give a draft the next number. Its lines and amounts never change again."""
    return await db.change(issuing.finalize_invoice, invoice_id)


@post("/invoices/{invoice_id:str}/pay", status_code=200)
async def pay_invoice(db: Db, invoice_id: FromPath[str], data: JSONBody[NewPayment]) -> Invoice:
    """Enter a payment that came another way than through Stripe."""
    return await db.change(settling.pay_invoice, invoice_id, data)


@post("/invoices/{invoice_id:str}/void", status_code=200)
async def void_invoice(db: Db, invoice_id: FromPath[str]) -> Invoice:
    """Void an invoice. What it billed goes on the next one; to forgive that, issue a credit note instead."""
    return await db.change(issuing.void_invoice, invoice_id)


@post("/invoices/{invoice_id:str}/credit-notes")
async def create_credit_note(db: Db, invoice_id: FromPath[str], data: JSONBody[NewCreditNote]) -> CreditNote:
    return await db.change(settling.create_credit_note, invoice_id, data)


account_router = Router(
    "/",
    route_handlers=[
        list_invoices,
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
        *(account_router, draft_invoice, discard_draft, finalize_invoice),
        *(pay_invoice, void_invoice, create_credit_note),
    ],
    tags=["Invoices"],
)
