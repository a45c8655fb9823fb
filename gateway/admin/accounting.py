"""Accounting's reports and their exports. A tenant's key gets its own part."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

from litestar import Router, get
from litestar.di import NamedDependency, Provide
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromQuery, QueryParameter, SkipValidation
from litestar.response.base import ASGIResponse

from saltgate.billing.accounting.ageing import AgeingReport, ageing_report
from saltgate.billing.accounting.balances import BalanceReport, balance_report
from saltgate.billing.accounting.figures import Figure
from saltgate.billing.accounting.movements import MovementPage, list_movements
from saltgate.billing.accounting.query import Age, ReportQuery
from saltgate.billing.accounting.summary import MonthSummary, month_summary
from saltgate.billing.exports.reports import Report, ReportFormat, report_file
from saltgate.billing.ledger.payments import PaymentKind, PaymentMethod
from saltgate.billing.metering.query import parse_range
from saltgate.gateway.admin.exports import download
from saltgate.gateway.admin.scope import IsOperator, TenantScope
from saltgate.gateway.admin.usage import From, Timezone, To
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices

_Query = NamedDependency[SkipValidation[ReportQuery]]
_Month = Annotated[str, QueryParameter(description="A billing month, such as 2027-01.")]
_Age = Annotated[Age | None, QueryParameter(description="Only the invoices of this age.")]
_Kind = Annotated[PaymentKind | None, QueryParameter(description="By default, all but write-offs.")]


def _monthly(tenant_scope: TenantScope, currency: FromQuery[str] = "", month: _Month = "") -> ReportQuery:
    return ReportQuery(tenant_id=tenant_scope, currency=currency or None, month=month or None)


def _in_range(
    services: InjectedServices, monthly: _Query, start: From = "", end: To = "", timezone: Timezone = ""
) -> ReportQuery:
    since, until = parse_range(start, end, timezone or services.catalog.timezone)
    return replace(monthly, start=since, end=until)


def _as_of(services: InjectedServices, monthly: _Query, end: To = "", timezone: Timezone = "") -> ReportQuery:
    return _in_range(services, monthly, "", end, timezone)


def _of_age(as_of: _Query, age: _Age = None) -> ReportQuery:
    return replace(as_of, age=age)


def _of_figure(in_range: _Query, figure: FromQuery[Figure] = "balance") -> ReportQuery:
    return replace(in_range, figure=figure)


def _of_payments(
    in_range: _Query,
    kind: _Kind = None,
    method: FromQuery[PaymentMethod | None] = None,
    invoice_id: FromQuery[str] = "",
) -> ReportQuery:
    return replace(in_range, kind=kind, method=method, invoice_id=invoice_id or None)


@get("/accounting/summary")
async def get_month_summary(services: InjectedServices, monthly: _Query) -> MonthSummary:
    """How balances got from the start of `month` to its end. By default it is this month."""
    async with services.database.snapshot() as tx:
        return await month_summary(tx, monthly)


@get("/accounting/ageing")
async def get_ageing(services: InjectedServices, of_age: _Query) -> AgeingReport:
    """What is owed, by how long it is overdue: at the end of `month`, or just before `to`, or now."""
    async with services.database.snapshot() as tx:
        return await ageing_report(tx, of_age)


@get("/accounting/balances")
async def get_balances(services: InjectedServices, as_of: _Query) -> BalanceReport:
    """Balances at the end of `month`, or just before `to`, or now."""
    async with services.database.snapshot() as tx:
        return await balance_report(tx, as_of)


@get("/accounting/movements")
async def get_movements(services: InjectedServices, of_figure: _Query, page: InjectedPage) -> MovementPage:
    """The rows behind a figure. With only `to`, they add up to a balance at that time."""
    return await list_movements(services.database, of_figure, page)


def _export_of(report: Report, query: Callable[..., ReportQuery], description: str) -> HTTPRouteHandler:
    async def export(
        services: InjectedServices,
        is_operator: IsOperator,
        asked: _Query,
        file_format: Annotated[ReportFormat, QueryParameter(name="format")] = "csv",
    ) -> ASGIResponse:
        file = report_file(services.database, report, file_format, asked)
        return download(services, None if is_operator else asked.tenant_id, file)

    export.__name__ = f"export_{report}"
    # Litestar refuses one function under two names, and a partial one is another.
    asked = Provide(partial(query), sync_to_thread=False)
    return get(f"/exports/{report}", description=description, dependencies={"asked": asked})(export)


router = Router(
    "/",
    route_handlers=[
        *(get_month_summary, get_ageing, get_balances, get_movements),
        _export_of("summary", _monthly, "Download a month's summary, with a row for each tenant."),
        _export_of("ageing", _as_of, "Download the ageing, with a row for each tenant."),
        _export_of("receivables", _of_age, "Download the ageing, with a row for each unpaid invoice."),
        _export_of("balances", _as_of, "Download each tenant's balances at a moment."),
        _export_of("movements", _of_figure, "Download the rows behind a figure."),
        _export_of("payments", _of_payments, "Download payments, credits, refunds and their reversals."),
        _export_of("journal", _in_range, "Download the ledger as a journal. Only it comes as `hledger`."),
    ],
    dependencies={
        query.__name__.removeprefix("_"): Provide(query, sync_to_thread=False)
        for query in (_monthly, _in_range, _as_of, _of_age, _of_figure)
    },
    tags=["Accounting"],
)
