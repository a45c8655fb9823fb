"""An accountant's pages: a month's summary, the ageing, balances, and the rows behind each figure."""

from datetime import UTC, datetime, timedelta
from typing import cast, get_args

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.visit import Answer, Page, Visit, view
from saltgate.billing.accounting.ageing import ageing_report
from saltgate.billing.accounting.balances import balance_report
from saltgate.billing.accounting.figures import Figure
from saltgate.billing.accounting.movements import list_movements
from saltgate.billing.accounting.query import Age, ReportQuery, months_and_currencies
from saltgate.billing.accounting.summary import month_summary
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.months import Day
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.exports.reports import Report, ReportFormat, report_file
from saltgate.billing.ledger.payments import PaymentKind, PaymentMethod
from saltgate.billing.metering.query import parse_time

_MOST_ROWS = 200


@view("/accounting", EVERYONE)
async def show_summary(visit: Visit) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, "accounting.html", await month_summary(tx, await _asked(visit, tx)))


@view("/accounting/ageing", EVERYONE)
async def show_ageing(visit: Visit) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, "ageing.html", await ageing_report(tx, await _asked(visit, tx)))


@view("/accounting/receivables", EVERYONE)
async def list_receivables(visit: Visit) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, "receivables.html", await ageing_report(tx, await _asked(visit, tx)))


@view("/accounting/balances", EVERYONE)
async def show_balances(visit: Visit) -> Page:
    async with visit.read() as tx:
        return await _show(visit, tx, "balances.html", await balance_report(tx, await _asked(visit, tx)))


@view("/accounting/movements", EVERYONE)
async def show_movements(visit: Visit) -> Page:
    async with visit.read() as tx:
        query = await _asked(visit, tx)
    page = await list_movements(visit.gateway.database, query, visit.page_request)
    async with visit.read() as tx:
        return await _show(visit, tx, "movements.html", page)


@view("/accounting/export", EVERYONE)
async def export_report(visit: Visit) -> Answer:
    report = cast(Report, visit.chosen("report", get_args(Report)) or "journal")
    file_format = cast(ReportFormat, visit.chosen("format", get_args(ReportFormat)) or "csv")
    async with visit.read() as tx:
        query = await _asked(visit, tx)
    return visit.gateway.export(
        visit.own_tenant_id, report_file(visit.gateway.database, report, file_format, query)
    )


async def _asked(visit: Visit, tx: Transaction) -> ReportQuery:
    """The query in the address. `through` is the last billing day to count."""
    given, end = visit.query, None
    if through := given.get("through"):
        end = (await get_calendar(tx)).day_named(parse_time(through, UTC, "through").date()).end
    return ReportQuery(
        tenant_id=visit.tenant_filter,
        currency=given.get("currency") or None,
        month=given.get("month") or None,
        end=end,
        figure=cast(Figure | None, visit.chosen("figure", get_args(Figure))),
        age=cast(Age | None, visit.chosen("age", get_args(Age))),
        kind=cast(PaymentKind | None, visit.chosen("kind", get_args(PaymentKind))),
        method=cast(PaymentMethod | None, visit.chosen("method", get_args(PaymentMethod))),
        invoice_id=given.get("invoice_id") or None,
    )


async def _show(visit: Visit, tx: Transaction, template: str, report: object) -> Page:
    def day_ending(end: datetime | None) -> Day | None:
        """The billing day that ends then, unless it is still to end."""
        return calendar.day_of(end - timedelta.resolution) if end and end < tx.now else None

    calendar = await get_calendar(tx)
    months, currencies = await months_and_currencies(tx, visit.own_tenant_id)
    return visit.show(
        template,
        report=report,
        months=sorted({*months, *filter(None, [visit.query.get("month")])}, reverse=True),
        currencies=currencies,
        calendar=calendar,
        day_ending=day_ending,
        names=await NamesById.read(tx, visit.own_tenant_id),
        most=_MOST_ROWS,
    )
