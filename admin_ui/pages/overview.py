from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.charts import (
    Chart,
    currencies_of,
    grouped,
    money_chart,
    tokens_by_class,
    with_top_series,
)
from saltgate.admin_ui.formats import duration_text, percent_text
from saltgate.admin_ui.groups import Labels, filters_of, rankings
from saltgate.admin_ui.pages.first_steps import first_steps
from saltgate.admin_ui.periods import QUICK_RANGES, query_for, quick_range
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.activity.reports import activity_report
from saltgate.billing.activity.schemas import ActivityReport
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.repository import unpaid_invoices
from saltgate.billing.invoices.waiting import count_drafts
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import totals_of, usage_report
from saltgate.billing.metering.schemas import UsageRow
from saltgate.billing.metering.summary import summarize

_TOP = 6
_FEWEST_TOP = 3  # of each currency


@view("/", EVERYONE)
async def show_overview(visit: Visit) -> Page:
    range_name, own = quick_range(visit.query), visit.own_tenant_id
    async with visit.read() as tx:
        query = query_for({"range": range_name}, tx.now, visit.zone, tenant_id=own)
        report = await usage_report(tx, replace(query, group_by=["key_id" if own else "tenant_id"]))
        summary = await summarize(tx, query, report)
        activity = None if own else await activity_report(tx, query)
        names, unpaid = await NamesById.read(tx, own), await unpaid_invoices(tx, own)
        steps, draft_counts = await first_steps(tx, own), None if own else await count_drafts(tx)
    currencies = currencies_of(report.data)
    currency = next((one for one in (visit.query.get("currency"), *currencies) if one in currencies), "USD")
    rows = [row for row in report.data if row.currency == currency]
    labels = Labels(names, with_tenant=False)
    owed: dict[str, Amount] = defaultdict(Amount, {currency: Amount()} if unpaid else {})
    for invoice in unpaid:
        owed[invoice.currency] += invoice.amount_remaining
    money = money_chart("Cost by key" if own else "Revenue from usage", query, currency)
    return visit.show(
        "overview.html",
        ranges=QUICK_RANGES,
        range_name=range_name,
        steps=steps,
        draft_counts=draft_counts,
        query=query,
        totals=report.totals,
        currency=currency,
        currencies=currencies,
        owed=owed,
        overdue=sum(invoice.due_at <= tx.now for invoice in unpaid),
        labels=labels,
        top=rankings(summary, max(_TOP // (len(currencies) or 1), _FEWEST_TOP)),
        filters_of=filters_of,
        money_chart=with_top_series(money, ((labels.of(row), row.start, row.cost) for row in rows)),
        tokens_chart=tokens_by_class(report.data, query),
        hits_chart=_hit_rates(report.data, query),
        activity=activity and activity.totals,
        activity_charts=activity and _activity_charts(activity, query),
    )


def _hit_rates(rows: Sequence[UsageRow], query: UsageQuery) -> Chart:
    chart = Chart("Cache hit rate", query, "lines", percent_text, "share")
    for start, own in grouped(rows, lambda row: row.start.astimezone(UTC)).items():
        if (tokens := totals_of(own).tokens).prompt:
            chart.add("Share of prompt tokens read", start, tokens.hit_rate)
    return chart


def _activity_charts(report: ActivityReport, query: UsageQuery) -> dict[str, Chart]:
    charts = {
        "first_token_ms": Chart("Time to first token", query, "lines", duration_text, "ms"),
        "per_token_ms": Chart("Time per token", query, "lines", duration_text, "ms"),
    }
    colours = {"Refused": 7, "Failed": 4}
    errors = Chart("Errors", query, series={"Refused": {}, "Failed": {}}, fixed_colours=colours)
    for row in report.data:
        for measure, chart in charts.items():
            for name in ("p50", "p95", "p99") if getattr(row, measure) else ():
                chart.add(name, row.start, getattr(getattr(row, measure), name))
        for name, codes in (("Refused", row.refusals), ("Failed", row.failures)):
            if codes:
                errors.add(name, row.start, sum(codes.values()))
    return charts | {"errors": errors}
