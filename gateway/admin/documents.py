from litestar import Response, Router, get
from litestar.params import FromPath

from billing.documents.service import MEDIA_TYPES, Format, render, sheet_of
from billing.documents.sheet import Sheet
from billing.invoices.repository import get_credit_note, get_invoice
from gateway.admin.scope import IsOperator, TenantScope
from gateway.http.dependencies import InjectedServices
from gateway.http.downloads import Disposition, file_headers
from gateway.services import Services

_PDF, _HTML = MEDIA_TYPES["pdf"], MEDIA_TYPES["html"]


@get("/invoices/{invoice_id:str}/pdf", media_type=_PDF)
async def get_invoice_pdf(
    services: InjectedServices, tenant_scope: TenantScope, is_operator: IsOperator, invoice_id: FromPath[str]
) -> Response[bytes]:
    return await _invoice(services, invoice_id, tenant_scope, is_operator, "pdf")


@get("/invoices/{invoice_id:str}/html", media_type=_HTML)
async def get_invoice_html(
    services: InjectedServices, tenant_scope: TenantScope, is_operator: IsOperator, invoice_id: FromPath[str]
) -> Response[bytes]:
    return await _invoice(services, invoice_id, tenant_scope, is_operator, "html")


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
    services: Services, invoice_id: str, tenant_id: str | None, drafts: bool, file_format: Format
) -> Response[bytes]:
    async with services.database.read() as tx:
        sheet = await sheet_of(tx, await get_invoice(tx, invoice_id, tenant_id=tenant_id, drafts=drafts))
    return await rendered(services, sheet, file_format)


async def _credit_note(
    services: Services, note_id: str, tenant_id: str | None, file_format: Format
) -> Response[bytes]:
    async with services.database.read() as tx:
        sheet = await sheet_of(tx, await get_credit_note(tx, note_id, tenant_id=tenant_id))
    return await rendered(services, sheet, file_format)


async def rendered(
    services: Services, sheet: Sheet, file_format: Format, disposition: Disposition = "inline"
) -> Response[bytes]:
    async with services.rendering:
        name, content = await render(sheet, file_format)
    return Response(content, headers=file_headers(name, disposition), media_type=MEDIA_TYPES[file_format])


router = Router(
    "/", route_handlers=[get_invoice_pdf, get_invoice_html, get_credit_note_pdf, get_credit_note_html]
)
