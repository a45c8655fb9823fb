from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody

from billing.invoices import drafts, issuing, repository, settling
from billing.invoices.schemas import CreditNote, Invoice, NewCreditNote, NewInvoice, NewPayment, StatusFilter
from billing.store.transaction import Page
from gateway.admin import documents
from gateway.admin.scope import Actor, IsOperator, TenantScope
from gateway.errors import missing_parameter
from gateway.http.access import OPEN_WHEN_OVERDUE
from gateway.http.dependencies import InjectedPage, InjectedServices


@get("/invoices")
async def list_invoices(
    services: InjectedServices,
    page: InjectedPage,
    tenant_scope: TenantScope,
    is_operator: IsOperator,
    status: FromQuery[StatusFilter | None] = None,
) -> Page[Invoice]:
    """Only the operator sees drafts."""
    async with services.database.read() as tx:
        return await repository.list_invoices(
            tx, page, tenant_id=tenant_scope, status=status, drafts=is_operator
        )


@get("/invoices/preview")
async def preview_invoice(services: InjectedServices, tenant_scope: TenantScope) -> Invoice:
    """What a draft would hold now. Nothing is stored."""
    if tenant_scope is None:
        raise missing_parameter("tenant_id")
    async with services.database.snapshot() as tx:
        return await drafts.preview_invoice(tx, tenant_scope)


@get("/invoices/{invoice_id:str}")
async def get_invoice(
    services: InjectedServices, tenant_scope: TenantScope, is_operator: IsOperator, invoice_id: FromPath[str]
) -> Invoice:
    async with services.database.read() as tx:
        return await repository.get_invoice(tx, invoice_id, tenant_id=tenant_scope, drafts=is_operator)


@get("/credit-notes")
async def list_credit_notes(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[CreditNote]:
    async with services.database.read() as tx:
        return await repository.list_credit_notes(tx, page, tenant_id=tenant_scope)


@get("/credit-notes/{credit_note_id:str}")
async def get_credit_note(
    services: InjectedServices, tenant_scope: TenantScope, credit_note_id: FromPath[str]
) -> CreditNote:
    async with services.database.read() as tx:
        return await repository.get_credit_note(tx, credit_note_id, tenant_id=tenant_scope)


@post("/invoices")
async def draft_invoice(services: InjectedServices, actor: Actor, data: JSONBody[NewInvoice]) -> Invoice:
    """If nothing is new since the last draft, that draft is the answer."""
    async with services.change(actor) as tx:
        return await drafts.draft_invoice(tx, data)


@delete("/invoices/{invoice_id:str}")
async def discard_draft(services: InjectedServices, actor: Actor, invoice_id: FromPath[str]) -> None:
    """What it held goes on the next invoice."""
    async with services.change(actor) as tx:
        await drafts.discard_draft(tx, invoice_id)


@post("/invoices/{invoice_id:str}/finalize", status_code=200)
async def finalize_invoice(services: InjectedServices, actor: Actor, invoice_id: FromPath[str]) -> Invoice:
    """It gets the next number, and never changes again."""
    async with services.change(actor) as tx:
        return await issuing.finalize_invoice(tx, invoice_id)


@post("/invoices/{invoice_id:str}/pay", status_code=200)
async def pay_invoice(
    services: InjectedServices, actor: Actor, invoice_id: FromPath[str], data: JSONBody[NewPayment]
) -> Invoice:
    """Enters money that came another way than through Stripe."""
    async with services.change(actor) as tx:
        return await settling.pay_invoice(tx, invoice_id, data)


@post("/invoices/{invoice_id:str}/void", status_code=200)
async def void_invoice(services: InjectedServices, actor: Actor, invoice_id: FromPath[str]) -> Invoice:
    """What it billed goes on the next invoice. To forgive that, issue a credit note instead."""
    async with services.change(actor) as tx:
        return await issuing.void_invoice(tx, invoice_id)


@post("/invoices/{invoice_id:str}/credit-notes")
async def create_credit_note(
    services: InjectedServices, actor: Actor, invoice_id: FromPath[str], data: JSONBody[NewCreditNote]
) -> CreditNote:
    async with services.change(actor) as tx:
        return await settling.create_credit_note(tx, invoice_id, data)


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
