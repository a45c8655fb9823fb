"""The usage explorer. All of its filters are in its URL."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast, get_args

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.charts import Chart, currencies_of, money_chart, with_top_series
from saltgate.admin_ui.formats import meter_name
from saltgate.admin_ui.forms.fields import Choice, Day, Field
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import distinct_labels, tenant_choice, zone_field
from saltgate.admin_ui.groups import Labels, filters_of, rankings
from saltgate.admin_ui.periods import RANGES, USUAL_RANGE, query_for
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_zone
from saltgate.billing.core.months import Calendar
from saltgate.billing.exports.service import FILE_TYPES
from saltgate.billing.exports.summary import SummaryFormat, summary_file
from saltgate.billing.metering.attribution.names import wanted_name
from saltgate.billing.metering.query import MOST_TOP, UsageQuery
from saltgate.billing.metering.reports import models_used, usage_report
from saltgate.billing.metering.schemas import Dimension, UsageRow
from saltgate.billing.metering.summary import summarize
from saltgate.billing.prices.meters import unit_meters

_GROUPS = {"tenant": "Tenant", "key": "Key", "model": "Model", "class": "Token class"}
_GROUPS |= {"end_user": "End user", "tag": "Tag"}
_DIMENSIONS: dict[str, list[Dimension]] = {
    "tenant": ["tenant_id"],
    "key": ["tenant_id", "key_id"],
    "model": ["model"],
    "class": [],
    "end_user": ["tenant_id", "end_user"],
    "tag": ["tenant_id", "tag"],
}
_MEASURES = {"cost": "Cost", "tokens": "Tokens", "requests": "Requests"}
_MEASURES |= {name: meter_name(name) for name in unit_meters()}
_BUCKETS = {"15m": "15 minutes", "hour": "Hour", "day": "Day", "month": "Month"}
_COMPARISONS = {"previous": "Previous period"}
_MOST_GROUPS = 200
_MOST_NAMES = 50  # end users or tags


@view("/usage", EVERYONE)
async def explore_usage(visit: Visit) -> Page:
    key_id, model = visit.query.get("key_id"), visit.query.get("model")
    async with visit.read() as tx:
        names = await NamesById.read(tx, visit.own_tenant_id)
        keys = (await NamesById.read(tx, visit.tenant_filter)).keys if visit.tenant_filter else {}
        if key_id in names.keys and key_id not in keys:  # the tenant was changed, and the key stayed behind
            notice = "All keys are shown, since the tenant of that key is not chosen."
            return visit.go("/usage", notice, **visit.query | {"key_id": None})
        form, models = _filters(visit, names, keys), [model] if model else []
        if (query := _query(visit, form, await get_calendar(tx))) is None:
            return visit.show("usage.html", 400, form=form, models=models, summary=None)
        report, compare = await usage_report(tx, query), bool(form.values["compare"])
        summary = await summarize(tx, query, report, compare=compare)
        models = sorted({*models, *await models_used(tx, query)})
    labels, grouping = Labels(names, with_tenant=query.tenant_id is None), form.values["group_by"]
    return visit.show(
        "usage.html",
        form=form,
        models=models,
        summary=summary,
        query=query,
        zone=query.timezone,
        zero=Amount(),
        most_in_a_file=MOST_TOP,
        labels=labels,
        filters_of=filters_of,
        grouping=_GROUPS[grouping],
        next_grouping=_next_grouping(grouping, query),
        rankings=rankings(summary, _MOST_GROUPS),
        unit_headings=[f"#{meter_name(name)}" for name in report.totals.units or ()],
        table_query=_table_query(query, compare=compare),
        charts=_charts(report.data, query, labels, form.values["measure"]),
    )


@view("/usage/export", EVERYONE)
async def export_table(visit: Visit) -> Page:
    given = defaultdict(str, visit.query)
    query = UsageQuery.parse(
        tenant_id=visit.tenant_filter,
        key_id=given["key_id"],
        model=given["model"],
        end_user=given["end_user"],
        tag=given["tag"],
        top=MOST_TOP,
        start=given["from"],
        end=given["to"],
        group_by=[given["group_by"]],
        timezone=given["timezone"] or visit.zone.key,
    )
    file_format = cast(SummaryFormat, visit.chosen("format", get_args(SummaryFormat)) or "csv")
    compare = bool(visit.chosen("compare", list(_COMPARISONS)))
    content = await summary_file(visit.gateway.database, query, file_format, compare=compare)
    file_type = FILE_TYPES[file_format]
    headers = {
        "content-disposition": f'attachment; filename="usage-summary{file_type.suffix}"',
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
    return Page(content, headers=headers, media_type=file_type.media_type.partition(";")[0])


def _table_query(query: UsageQuery, *, compare: bool) -> dict[str, object]:
    """The parameters of `export_table`. They name the range by its ends, so that midnight cannot move it."""
    start, end = query.span
    return {
        "tenant_id": query.tenant_id,
        "key_id": query.key_id,
        "model": query.model,
        "end_user": query.end_user,
        "tag": query.tag,
        "from": start.isoformat(),
        "to": end.isoformat(),
        "timezone": str(query.timezone),
        "group_by": ",".join(query.group_by) or "class",
        "compare": compare and "previous",
    }


def _next_grouping(grouping: str, query: UsageQuery) -> str:
    """What one row of the table is broken down by, when it is opened."""
    if grouping != "model" and not query.model:
        return "model"
    if grouping == "key" or query.key_id:
        return "class"
    return "key" if grouping == "tenant" or query.tenant_id else "tenant"


def _filters(visit: Visit, names: NamesById, keys: Mapping[str, str]) -> Form:
    groups = {name: label for name, label in _GROUPS.items() if name != "tenant" or not visit.own_tenant_id}
    key = Choice("key_id", "Key", options=distinct_labels(keys), blank="All keys")
    return Form(
        "Usage",
        [
            *([] if visit.own_tenant_id else [tenant_choice(names.tenants)]),
            *([key] if visit.tenant_filter or visit.query.get("key_id") else []),
            Choice("range", "Range", options=RANGES),
            Day("from", "From"),
            Day("through", "Through"),
            zone_field(),
            Field("end_user", "End user"),
            Field("tag", "Tag"),
            Choice("group_by", "Group by", options=groups),
            Choice("bucket", "Step", options=_BUCKETS, blank="Automatic"),
            Choice("measure", "Chart", options=_MEASURES),
            Choice("compare", "Compare with", options=_COMPARISONS, blank="Nothing"),
        ],
    )


def _query(visit: Visit, form: Form, calendar: Calendar) -> UsageQuery | None:
    """The query that the filters ask for, or `None` if the form has a mistake to show."""
    given = {name: value for name, value in visit.query.items() if value.strip()}
    usual = {
        "range": USUAL_RANGE,
        "timezone": visit.zone.key,
        "measure": "cost",
        "group_by": "model" if visit.tenant_filter else "tenant",
    }
    has_dates = given.get("range", "custom") == "custom" and given.keys() & {"from", "through"}
    if not form.read(usual | given | ({"range": "custom"} if has_dates else {})):
        return None
    filters = form.values
    try:
        if (filters["group_by"], filters["measure"]) == ("class", "requests"):
            message = "A request has tokens of several classes; chart its cost or tokens."
            raise InvalidInputError(message, param="measure")
        return query_for(
            filters,
            visit.gateway.database.clock(),
            checked_zone(filters["timezone"]),
            calendar if filters["timezone"] == calendar.timezone else None,
            tenant_id=visit.tenant_filter,
            key_id=filters.get("key_id"),
            model=given.get("model"),
            end_user=wanted_name(filters["end_user"]),
            tag=wanted_name(filters["tag"]),
            top=_MOST_NAMES,
            group_by=_DIMENSIONS[filters["group_by"]],
            by_class=filters["group_by"] == "class",
        )
    except InvalidInputError as error:
        form.add_error(error)
        return None


def _charts(rows: Sequence[UsageRow], query: UsageQuery, labels: Labels, measure: str) -> list[Chart]:
    """The charts of a measure: one, or for cost one for each currency."""
    overlap = "tag" in query.group_by
    if measure != "cost":
        rows = [row for row in rows if not row.meter or _count(row, measure)]  # other meters have none
        counts = ((labels.of(row), row.start, _count(row, measure)) for row in rows)
        return [with_top_series(Chart(_MEASURES[measure], query), counts, overlap=overlap)]
    return [
        with_top_series(
            money_chart(f"Cost in {currency}", query, currency),
            ((labels.of(row), row.start, row.cost) for row in rows if row.currency == currency),
            overlap=overlap,
        )
        for currency in currencies_of(rows)
    ]


def _count(row: UsageRow, measure: str) -> int:
    if measure == "requests":
        return row.requests
    return row.tokens.count if measure == "tokens" else row.usage[measure, ""]
