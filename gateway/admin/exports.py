from collections.abc import AsyncGenerator
from typing import Annotated

from litestar import get
from litestar.params import FromPath, QueryParameter
from litestar.response.base import ASGIResponse

from saltgate.billing.exports.schemas import Dataset, Format, Selection
from saltgate.billing.exports.service import FILE_TYPES, export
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
    """Download usage, chosen by when it was admitted, or invoices, by when they were issued."""
    selection = Selection(tenant_scope, *span, wanted)
    return download(services, None if is_operator else tenant_scope, dataset, file_format, selection)


def download(
    services: Services, asker: str | None, dataset: Dataset, file_format: Format, selection: Selection
) -> ASGIResponse:
    """Stream an export, unless `asker` (a tenant's id, or `None` for the operator) has too many running."""

    async def parts() -> AsyncGenerator[bytes, None]:
        if services.exports[asker] >= _MOST_AT_ONCE:
            message = f"You have {_MOST_AT_ONCE} exports running; wait for one to end."
            raise ApiError(429, "too_many_exports", message, headers={"retry-after": "5"})
        services.exports[asker] += 1
        try:
            async for part in export(services.database, dataset, file_format, selection):
                yield part
        finally:
            services.exports[asker] -= 1

    file_type = FILE_TYPES[file_format]
    return Download(parts(), f"{dataset}{file_type.suffix}", file_type.media_type)
