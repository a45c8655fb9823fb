from collections.abc import AsyncGenerator
from typing import Annotated

from litestar import get
from litestar.params import FromPath, QueryParameter
from litestar.response.base import ASGIResponse

from saltgate.billing.exports.schemas import Dataset, ExportFile, Format, Selection
from saltgate.billing.exports.service import export_file
from saltgate.gateway.admin.invoice_filters import INVOICE_FILTERS, WantedInvoices
from saltgate.gateway.admin.record_filters import FILTERS, InjectedSpan, Wanted
from saltgate.gateway.admin.scope import IsOperator, TenantScope
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.downloads import Download
from saltgate.gateway.services import Services

_MOST_AT_ONCE = 2


@get("/exports/{dataset:str}", tags=["Exports"], dependencies=FILTERS)
async def get_export(
    services: InjectedServices,
    tenant_scope: TenantScope,
    is_operator: IsOperator,
    span: InjectedSpan,
    wanted: Wanted,
    dataset: FromPath[Dataset],
    file_format: Annotated[Format, QueryParameter(name="format")] = "csv",
) -> ASGIResponse:
    """Download usage, chosen by when it was admitted."""
    selection = Selection(tenant_scope, *span, wanted)
    file = export_file(services.database, dataset, file_format, selection)
    return download(services, None if is_operator else tenant_scope, file)


@get("/exports/invoices", tags=["Exports"], dependencies=FILTERS | INVOICE_FILTERS)
async def get_invoice_export(
    services: InjectedServices,
    is_operator: IsOperator,
    span: InjectedSpan,
    wanted: WantedInvoices,
    file_format: Annotated[Format, QueryParameter(name="format")] = "csv",
) -> ASGIResponse:
    """Download the lines of invoices and credit notes. `from` and `to` go by when they were issued."""
    selection = Selection(wanted.tenant_id, *span, invoices=wanted)
    file = export_file(services.database, "invoices", file_format, selection)
    return download(services, None if is_operator else wanted.tenant_id, file)


def download(services: Services, asker: str | None, file: ExportFile) -> ASGIResponse:
    """Stream an export, unless `asker` (a tenant's id, or `None` for the operator) has too many running."""

    async def parts() -> AsyncGenerator[bytes, None]:
        if services.exports[asker] >= _MOST_AT_ONCE:
            message = f"You have {_MOST_AT_ONCE} exports running; wait for one to end."
            raise ApiError(429, "too_many_exports", message, headers={"retry-after": "5"})
        services.exports[asker] += 1
        try:
            async for part in file.parts:
                yield part
        finally:
            services.exports[asker] -= 1

    return Download(parts(), file.name, file.media_type)
