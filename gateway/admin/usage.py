from typing import Annotated

from litestar import Router, get
from litestar.params import QueryParameter

from saltgate.billing.activity import repository as activity
from saltgate.billing.activity.reports import activity_report
from saltgate.billing.activity.schemas import ActivityReport, Refusal
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.metering.query import UsageQuery, parse_range
from saltgate.billing.metering.reports import usage_report
from saltgate.billing.metering.schemas import UsageReport
from saltgate.gateway.admin.scope import Db, TenantScope
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices

_TIME = "An RFC 3339 time, or a date or local time in `timezone`."

From = Annotated[str, QueryParameter(name="from", description=_TIME)]
To = Annotated[str, QueryParameter(name="to", description=f"{_TIME} Not included.")]
Bucket = Annotated[str, QueryParameter(description="15m, hour, day or month.")]
Timezone = Annotated[
    str, QueryParameter(description="An IANA name, such as Asia/Kolkata. By default, billing's.")
]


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
    timezone: Timezone = "",
) -> UsageReport:
    query = UsageQuery.parse(
        tenant_id=tenant_scope,
        start=start,
        end=end,
        bucket=bucket,
        group_by=group_by or [],
        timezone=timezone or services.catalog.timezone,
    )
    async with services.database.read() as tx:
        return await usage_report(tx, query)


@get("/refusals")
async def list_refusals(
    services: InjectedServices,
    db: Db,
    page: InjectedPage,
    tenant_scope: TenantScope,
    start: From = "",
    end: To = "",
    timezone: Timezone = "",
    code: Annotated[str, QueryParameter(description="Only those with this error code.")] = "",
) -> Page[Refusal]:
    """Requests for a model that were turned away in the last 30 days. They cost nothing."""
    span = parse_range(start, end, timezone or services.catalog.timezone)
    return await db.read(activity.list_refusals, page, tenant_id=tenant_scope, span=span, code=code or None)


@get("/activity", tags=["Usage"])
async def get_activity(
    services: InjectedServices,
    start: From = "",
    end: To = "",
    bucket: Bucket = "hour",
    timezone: Timezone = "",
) -> ActivityReport:
    """Percentiles of time, and errors, over all tenants. Without `from`, it is the day before `to`."""
    timezone = timezone or services.catalog.timezone
    query = UsageQuery.parse(
        tenant_id=None, start=start, end=end, bucket=bucket, group_by=[], timezone=timezone
    )
    async with services.database.read() as tx:
        return await activity_report(tx, query)


router = Router("/", route_handlers=[list_refusals, get_usage], tags=["Usage"])
