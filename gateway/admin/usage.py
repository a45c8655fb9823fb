from dataclasses import replace
from typing import Annotated

from litestar import Router, get
from litestar.di import NamedDependency, Provide
from litestar.params import QueryParameter, SkipValidation
from litestar.response.base import ASGIResponse

from saltgate.billing.activity import repository as activity
from saltgate.billing.activity.reports import activity_report
from saltgate.billing.activity.schemas import ActivityReport, Refusal
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.exports.service import FILE_TYPES
from saltgate.billing.exports.summary import SummaryFormat, summary_file
from saltgate.billing.metering.query import USUAL_TOP, UsageQuery, parse_bucket, parse_range
from saltgate.billing.metering.reports import usage_report
from saltgate.billing.metering.schemas import UsageReport
from saltgate.billing.metering.summary import UsageSummary, usage_summary
from saltgate.gateway.admin.scope import Db, TenantScope
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices
from saltgate.gateway.http.downloads import file_headers

_TIME = "An RFC 3339 time, or a date or local time in `timezone`."

From = Annotated[str, QueryParameter(name="from", description=_TIME)]
To = Annotated[str, QueryParameter(name="to", description=f"{_TIME} Not included.")]
Bucket = Annotated[str, QueryParameter(description="15m, hour, day or month.")]
Timezone = Annotated[
    str, QueryParameter(description="An IANA name, such as Asia/Kolkata. By default, billing's.")
]
KeyId = Annotated[str, QueryParameter(description="Only this key's.")]
Model = Annotated[str, QueryParameter(description="Only this model's, by the name that it is served under.")]
EndUser = Annotated[str, QueryParameter(description="Only this end user's, as sent or as shown.")]
Tag = Annotated[str, QueryParameter(description="Only that of requests with this tag.")]
Top = Annotated[int, QueryParameter(description="How many end users or tags to list, the dearest first.")]
After = Annotated[
    str | None,
    QueryParameter(description="List end users or tags by name instead: empty at first, then `next_after`."),
]
Compare = Annotated[
    bool, QueryParameter(description="Add the period before, up to the same point if this one is not over.")
]
Query = NamedDependency[SkipValidation[UsageQuery]]


def _usage_query(
    services: InjectedServices,
    tenant_scope: TenantScope,
    key_id: KeyId = "",
    model: Model = "",
    end_user: EndUser = "",
    tag: Tag = "",
    top: Top = USUAL_TOP,
    after: After = None,
    start: From = "",
    end: To = "",
    group_by: Annotated[
        list[str] | None,
        QueryParameter(description="Any of tenant, key, model and class, and end_user or tag."),
    ] = None,
    timezone: Timezone = "",
) -> UsageQuery:
    return UsageQuery.parse(
        tenant_id=tenant_scope,
        key_id=key_id,
        model=model,
        end_user=end_user,
        tag=tag,
        top=top,
        after=after,
        start=start,
        end=end,
        group_by=group_by or (),
        timezone=timezone or services.catalog.timezone,
    )


_QUERY = {"usage_query": Provide(_usage_query, sync_to_thread=False)}


@get("/usage", dependencies=_QUERY)
async def get_usage(services: InjectedServices, usage_query: Query, bucket: Bucket = "day") -> UsageReport:
    async with services.database.snapshot() as tx:
        return await usage_report(tx, replace(usage_query, bucket=parse_bucket(bucket)))


@get("/usage/summary", dependencies=_QUERY)
async def get_usage_summary(
    services: InjectedServices, usage_query: Query, compare: Compare = False
) -> UsageSummary:
    """Each group's usage over the whole range."""
    async with services.database.snapshot() as tx:
        return await usage_summary(tx, usage_query, compare=compare)


@get("/usage/summary/export", dependencies=_QUERY)
async def export_usage_summary(
    services: InjectedServices,
    usage_query: Query,
    compare: Compare = False,
    file_format: Annotated[SummaryFormat, QueryParameter(name="format")] = "csv",
) -> ASGIResponse:
    """Download the summary, with a row for each group."""
    content = await summary_file(services.database, usage_query, file_format, compare=compare)
    file_type = FILE_TYPES[file_format]
    headers = file_headers(f"usage-summary{file_type.suffix}", "attachment")
    return ASGIResponse(body=content, headers=headers | {"content-type": file_type.media_type})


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
    query = UsageQuery.parse(start=start, end=end, bucket=bucket, timezone=timezone)
    async with services.database.read() as tx:
        return await activity_report(tx, query)


router = Router(
    "/", route_handlers=[list_refusals, get_usage, get_usage_summary, export_usage_summary], tags=["Usage"]
)
