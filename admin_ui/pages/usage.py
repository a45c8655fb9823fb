"""The usage explorer. All of its filters are in its URL."""

from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

from admin_ui.access import EVERYONE
from admin_ui.charts import Chart, currencies_of, grouped, money_chart, with_the_largest
from admin_ui.formats import class_name
from admin_ui.forms.fields import Choice, Day
from admin_ui.forms.form import Form
from admin_ui.forms.shared import tenant_choice, told_apart, zone_field
from admin_ui.periods import RANGES, USUAL_RANGE, query_for
from admin_ui.views import Answer, view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.amounts import Amount
from billing.errors import InvalidInputError
from billing.exports.schemas import Dataset, Format, Selection
from billing.fields import checked_zone
from billing.metering.query import UsageQuery, parse_range
from billing.metering.reports import totals_of, usage_report
from billing.metering.schemas import Dimension, UsageRow, UsageTotals

_GROUPS = {"tenant": "Tenant", "key": "Key", "model": "Model", "class": "Token class"}
_DIMENSIONS: dict[str, list[Dimension]] = {
    "tenant": ["tenant_id"],
    "key": ["tenant_id", "key_id"],
    "model": ["model"],
    "class": [],
}
_MEASURES = {"cost": "Cost", "tokens": "Tokens", "requests": "Requests"}
_BUCKETS = {"15m": "15 minutes", "hour": "Hour", "day": "Day", "month": "Month"}
_MOST_GROUPS = 200


class Group(NamedTuple):
    label: str
    currency: str
    totals: UsageTotals


@view("/usage", EVERYONE)
async def explore_usage(visit: Visit) -> Page:
    async with visit.read() as tx:
        names = await Names.read(tx, visit.own_tenant_id)
        form = _filters(visit, names)
        if (query := _query(visit, form)) is None:
            return visit.show("usage.html", 400, form=form, report=None)
        report = await usage_report(tx, query)
    labels = _Labels(names, with_tenant=query.tenant_id is None)
    groups = [
        Group(*key, totals_of(rows))
        for key, rows in grouped(report.data, lambda row: (labels.of(row), row.currency)).items()
    ]
    currencies = currencies_of(report.data)
    groups.sort(key=lambda group: (currencies.index(group.currency), -(group.totals.cost or Amount())))
    return visit.show(
        "usage.html",
        form=form,
        report=report,
        query=query,
        currencies=currencies,
        zone=query.timezone,
        grouping=_GROUPS[form.values["group_by"]],
        groups=groups[:_MOST_GROUPS],
        more_groups=len(groups[_MOST_GROUPS:]),
        charts=_charts(report.data, query, labels, form.values["measure"]),
    )


@view("/export", EVERYONE)
async def export(visit: Visit) -> Answer:
    given = visit.query
    for name, choices in (("dataset", get_args(Dataset)), ("format", get_args(Format))):
        if given.get(name) not in choices:
            raise InvalidInputError(f"'{name}' takes {', '.join(choices)}.")
    selection = Selection(visit.tenant_filter, *parse_range(given.get("from", ""), given.get("to", "")))
    return visit.gateway.export(
        visit.own_tenant_id, cast(Dataset, given["dataset"]), cast(Format, given["format"]), selection
    )


def _filters(visit: Visit, names: Names) -> Form:
    groups = {name: label for name, label in _GROUPS.items() if name != "tenant" or not visit.own_tenant_id}
    return Form(
        "Usage",
        [
            *([] if visit.own_tenant_id else [tenant_choice(names.tenants)]),
            Choice("range", "Range", options=RANGES),
            Day("from", "From"),
            Day("through", "Through"),
            zone_field(),
            Choice("group_by", "Group by", options=groups),
            Choice("bucket", "Step", options=_BUCKETS, blank="Automatic"),
            Choice("measure", "Chart", options=_MEASURES),
        ],
    )


def _query(visit: Visit, form: Form) -> UsageQuery | None:
    """`None` if the form has a mistake to show."""
    given = {name: value for name, value in visit.query.items() if value.strip()}
    usual = {
        "range": USUAL_RANGE,
        "timezone": visit.zone.key,
        "measure": "cost",
        "group_by": "model" if visit.tenant_filter else "tenant",
    }
    has_dates = given.get("range", "custom") == "custom" and given.keys() & {"from", "through"}
    if not form.take(usual | given | ({"range": "custom"} if has_dates else {})):
        return None
    filters = form.values
    try:
        if (filters["group_by"], filters["measure"]) == ("class", "requests"):
            raise InvalidInputError(
                "A request has tokens of several classes; chart its cost or tokens.", param="measure"
            )
        return query_for(
            filters,
            visit.gateway.database.clock(),
            checked_zone(filters["timezone"]),
            tenant_id=visit.tenant_filter,
            group_by=_DIMENSIONS[filters["group_by"]],
            by_class=filters["group_by"] == "class",
        )
    except InvalidInputError as error:
        form.blame(error)
        return None


class _Labels:
    def __init__(self, names: Names, *, with_tenant: bool) -> None:
        self._tenants, self._keys = told_apart(names.tenants), told_apart(names.keys)
        self._with_tenant = with_tenant

    def of(self, row: UsageRow) -> str:
        if row.token_class:
            return class_name(row.token_class, row.ttl)
        tenant = self._tenants.get(row.tenant_id or "", "")
        if row.key_id:
            return f"{tenant}: {self._keys[row.key_id]}" if self._with_tenant else self._keys[row.key_id]
        return row.model or tenant


def _charts(rows: Sequence[UsageRow], query: UsageQuery, labels: _Labels, measure: str) -> list[Chart]:
    """Currencies cannot be added, so each has its own."""
    if measure != "cost":
        counts = (
            (labels.of(row), row.start, row.requests if measure == "requests" else row.tokens.count)
            for row in rows
        )
        return [with_the_largest(Chart(_MEASURES[measure], query), counts)]
    return [
        with_the_largest(
            money_chart(f"Cost in {currency}", query, currency),
            ((labels.of(row), row.start, row.cost) for row in rows if row.currency == currency),
        )
        for currency in currencies_of(rows)
    ]
