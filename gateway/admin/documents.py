from litestar import Response, Router, get
from litestar.params import FromPath, FromQuery

from saltgate.billing.invoices.documents import content
from saltgate.billing.invoices.documents.content import DocumentContent
from saltgate.billing.invoices.documents.service import MEDIA_TYPES, Format, document_content, render
from saltgate.billing.invoices.repository import get_credit_note, get_invoice
from saltgate.gateway.admin.scope import IsOperator, TenantScope
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.downloads import Disposition, file_headers
from saltgate.gateway.services import Services

_PDF, _HTML = MEDIA_TYPES["pdf"], MEDIA_TYPES["html"]


@get("/invoices/{invoice_id:str}/pdf", media_type=_PDF)
async def get_invoice_pdf(
    services: InjectedServices,
    tenant_scope: TenantScope,
    is_operator: IsOperator,
    invoice_id: FromPath[str],
    as_issued: FromQuery[bool] = False,
) -> Response[bytes]:
    return await _invoice(services, invoice_id, tenant_scope, is_operator, "pdf", as_issued)


@get("/invoices/{invoice_id:str}/html", media_type=_HTML)
async def get_invoice_html(
    services: InjectedServices,
    tenant_scope: TenantScope,
    is_operator: IsOperator,
    invoice_id: FromPath[str],
    as_issued: FromQuery[bool] = False,
) -> Response[bytes]:
    return await _invoice(services, invoice_id, tenant_scope, is_operator, "html", as_issued)


@get("/credit-notes/{credit_note_id:str}/pdf", media_type=_PDF)
async def get_credit_note_pdf(
    services: InjectedServices, tenant_scope: TenantScope, credit_note_id: FromPath[str]
) -> Response[bytes]:
    return await _credit_note(services, credit_note_id, tenant_scope, "pdf")


@get("/credit-notes/{credit_note_id:str}/html", media_type=_HTML)
async def get_credit_note_html(
    services: InjectedServices, tenant_scope: TenantScope, credit_note_id: FromPath[str]
) -> Response[bytes]:
    return await _credit_note(services, credit_note_id, tenant_scope, "html")


async def _invoice(
    services: Services,
    invoice_id: str,
    tenant_id: str | None,
    drafts: bool,
    file_format: Format,
    as_issued: bool,
) -> Response[bytes]:
    async with services.database.read() as tx:
        invoice = await get_invoice(tx, invoice_id, tenant_id=tenant_id, drafts=drafts)
        document = await document_content(tx, content.as_issued(invoice) if as_issued else invoice)
    return await rendered(document, file_format)


async def _credit_note(
    services: Services, note_id: str, tenant_id: str | None, file_format: Format
) -> Response[bytes]:
    async with services.database.read() as tx:
        document = await document_content(tx, await get_credit_note(tx, note_id, tenant_id=tenant_id))
    return await rendered(document, file_format)


async def rendered(
    document: DocumentContent, file_format: Format, disposition: Disposition = "inline"
) -> Response[bytes]:
    name, body = await render(document, file_format)
    return Response(body, headers=file_headers(name, disposition), media_type=MEDIA_TYPES[file_format])


router = Router(
    "/", route_handlers=[get_invoice_pdf, get_invoice_html, get_credit_note_pdf, get_credit_note_html]
)
