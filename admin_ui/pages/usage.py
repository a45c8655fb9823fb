"""The usage explorer. All of its filters are in its URL."""

from collections.abc import Sequence
from typing import NamedTuple

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.charts import Chart, currencies_of, grouped, money_chart, with_top_series
from saltgate.admin_ui.formats import meter_name
from saltgate.admin_ui.forms.fields import Choice, Day
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import distinct_labels, tenant_choice, zone_field
from saltgate.admin_ui.periods import RANGES, USUAL_RANGE, query_for
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_zone
from saltgate.billing.core.months import Calendar
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import totals_of, usage_report
from saltgate.billing.metering.schemas import Dimension, UsageRow, UsageTotals
from saltgate.billing.prices.meters import unit_meters

_GROUPS = {"tenant": "Tenant", "key": "Key", "model": "Model", "class": "Token class"}
_DIMENSIONS: dict[str, list[Dimension]] = {
    "tenant": ["tenant_id"],
    "key": ["tenant_id", "key_id"],
    "model": ["model"],
    "class": [],
}
_MEASURES = {"cost": "Cost", "tokens": "Tokens", "requests": "Requests"}
_MEASURES |= {name: meter_name(name) for name in unit_meters()}
_BUCKETS = {"15m": "15 minutes", "hour": "Hour", "day": "Day", "month": "Month"}
_MOST_GROUPS = 200


class UsageGroup(NamedTuple):
    label: str
    currency: str
    totals: UsageTotals


@view("/usage", EVERYONE)
async def explore_usage(visit: Visit) -> Page:
    async with visit.read() as tx:
        names = await NamesById.read(tx, visit.own_tenant_id)
        form = _filters(visit, names)
        if (query := _query(visit, form, await get_calendar(tx))) is None:
            return visit.show("usage.html", 400, form=form, report=None)
        report = await usage_report(tx, query)
    labels = _Labels(names, with_tenant=query.tenant_id is None)
    groups = [
        UsageGroup(*key, totals_of(rows))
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
        unit_headings=[f"#{meter_name(name)}" for name in report.totals.units or ()],
        more_groups=len(groups[_MOST_GROUPS:]),
        charts=_charts(report.data, query, labels, form.values["measure"]),
    )


def _filters(visit: Visit, names: NamesById) -> Form:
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
            group_by=_DIMENSIONS[filters["group_by"]],
            by_class=filters["group_by"] == "class",
        )
    except InvalidInputError as error:
        form.add_error(error)
        return None


class _Labels:
    def __init__(self, names: NamesById, *, with_tenant: bool) -> None:
        self._tenants, self._keys = distinct_labels(names.tenants), distinct_labels(names.keys)
        self._with_tenant = with_tenant

    def of(self, row: UsageRow) -> str:
        if row.meter:
            return meter_name(row.meter, row.ttl)
        tenant = self._tenants.get(row.tenant_id or "", "")
        if row.key_id:
            return f"{tenant}: {self._keys[row.key_id]}" if self._with_tenant else self._keys[row.key_id]
        return row.model or tenant


def _charts(rows: Sequence[UsageRow], query: UsageQuery, labels: _Labels, measure: str) -> list[Chart]:
    """The charts of a measure: one, or for cost one for each currency."""
    if measure != "cost":
        rows = [row for row in rows if not row.meter or _count(row, measure)]  # other meters have none
        counts = ((labels.of(row), row.start, _count(row, measure)) for row in rows)
        return [with_top_series(Chart(_MEASURES[measure], query), counts)]
    return [
        with_top_series(
            money_chart(f"Cost in {currency}", query, currency),
            ((labels.of(row), row.start, row.cost) for row in rows if row.currency == currency),
        )
        for currency in currencies_of(rows)
    ]


def _count(row: UsageRow, measure: str) -> int:
    if measure == "requests":
        return row.requests
    return row.tokens.count if measure == "tokens" else row.usage[measure, ""]
