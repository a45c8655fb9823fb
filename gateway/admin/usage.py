from typing import Annotated

from litestar import Router, get
from litestar.params import FromPath, QueryParameter

from billing.metering import repository
from billing.metering.query import UsageQuery
from billing.metering.reports import usage_report
from billing.metering.schemas import UsageRecord, UsageReport
from billing.store.transaction import Page
from gateway.admin.scope import TenantScope
from gateway.http.dependencies import InjectedPage, InjectedServices

_TIME = "An RFC 3339 time, or a date or local time in `timezone`."

From = Annotated[str, QueryParameter(name="from", description=_TIME)]
To = Annotated[str, QueryParameter(name="to", description=f"{_TIME} Not included.")]
Timezone = Annotated[str, QueryParameter(description="An IANA name, such as Asia/Kolkata.")]


@get("/requests")
async def list_requests(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[UsageRecord]:
    async with services.database.read() as tx:
        return await repository.list_records(tx, page, tenant_id=tenant_scope)


@get("/requests/{request_id:str}")
async def get_request(
    services: InjectedServices, tenant_scope: TenantScope, request_id: FromPath[str]
) -> UsageRecord:
    """The id is the one that the tenant saw, in the response and in `x-request-id`."""
    async with services.database.read() as tx:
        return await repository.get_record(tx, request_id, tenant_id=tenant_scope)


@get("/usage")
async def get_usage(
    services: InjectedServices,
    tenant_scope: TenantScope,
    start: From = "",
    end: To = "",
    bucket: Annotated[str, QueryParameter(description="15m, hour, day or month.")] = "day",
    group_by: Annotated[list[str] | None, QueryParameter(description="Any of tenant, key and model.")] = None,
    timezone: Timezone = "UTC",
) -> UsageReport:
    query = UsageQuery.parse(
        tenant_id=tenant_scope,
        start=start,
        end=end,
        bucket=bucket,
        group_by=group_by or [],
        timezone=timezone,
    )
    async with services.database.read() as tx:
        return await usage_report(tx, query)


router = Router("/", route_handlers=[list_requests, get_request, get_usage], tags=["Usage"])
