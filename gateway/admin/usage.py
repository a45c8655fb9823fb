from typing import Annotated

from litestar import Router, get
from litestar.params import FromPath, FromQuery, QueryParameter

from billing.activity import repository as activity
from billing.activity.reports import activity_report
from billing.activity.schemas import ActivityReport, Refusal
from billing.metering import repository
from billing.metering.query import UsageQuery
from billing.metering.reports import usage_report
from billing.metering.schemas import RecordPage, Status, UsageRecord, UsageReport
from billing.store.transaction import Page
from gateway.admin.scope import TenantScope
from gateway.http.dependencies import InjectedPage, InjectedServices

_TIME = "An RFC 3339 time, or a date or local time in `timezone`."

From = Annotated[str, QueryParameter(name="from", description=_TIME)]
To = Annotated[str, QueryParameter(name="to", description=f"{_TIME} Not included.")]
Bucket = Annotated[str, QueryParameter(description="15m, hour, day or month.")]
Timezone = Annotated[str, QueryParameter(description="An IANA name, such as Asia/Kolkata.")]


@get("/requests")
async def list_requests(
    services: InjectedServices,
    page: InjectedPage,
    tenant_scope: TenantScope,
    status: FromQuery[Status | None] = None,
) -> RecordPage:
    async with services.database.read() as tx:
        return await repository.list_records(tx, page, tenant_id=tenant_scope, status=status)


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
    bucket: Bucket = "day",
    group_by: Annotated[
        list[str] | None, QueryParameter(description="Any of tenant, key, model and class.")
    ] = None,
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


@get("/refusals")
async def list_refusals(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[Refusal]:
    """Requests for a model that were turned away in the last 30 days. They cost nothing."""
    async with services.database.read() as tx:
        return await activity.list_refusals(tx, page, tenant_id=tenant_scope)


@get("/activity", tags=["Usage"])
async def get_activity(
    services: InjectedServices,
    start: From = "",
    end: To = "",
    bucket: Bucket = "hour",
    timezone: Timezone = "UTC",
) -> ActivityReport:
    """Percentiles of time, and errors, over all tenants. Without `from`, it is the day before `to`."""
    query = UsageQuery.parse(
        tenant_id=None, start=start, end=end, bucket=bucket, group_by=[], timezone=timezone
    )
    async with services.database.read() as tx:
        return await activity_report(tx, query)


router = Router("/", route_handlers=[list_requests, get_request, list_refusals, get_usage], tags=["Usage"])
