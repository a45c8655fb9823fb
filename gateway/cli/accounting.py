"""Accounting's reports, as JSON. `saltgate export` writes them as files."""

from typing import Any

import click

from saltgate.billing.accounting.ageing import AgeingReport, ageing_report
from saltgate.billing.accounting.balances import BalanceReport, balance_report
from saltgate.billing.accounting.query import ReportQuery
from saltgate.billing.accounting.summary import MonthSummary, month_summary
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.query import parse_range
from saltgate.gateway.cli.jobs import database_report

_TENANT = click.option("--tenant", help="Only this one: an id or a name.")
_CURRENCY = click.option("--currency", help="Only tenants in this one.")
_AT_END_OF = click.option("--month", metavar="YYYY-MM", help="At the end of this billing month.")
_BEFORE = click.option("--to", "end", default="", metavar="TIME", help="Just before this date or time.")


@click.group()
def accounting() -> None:
    """Report on the books. `saltgate export` writes these as files, and the journal too."""


@accounting.command()
@click.option("--month", metavar="YYYY-MM", help="A billing month.  [default: this one]")
@_TENANT
@_CURRENCY
@database_report
async def summary(tx: Transaction, **filters: Any) -> MonthSummary:
    """Show how balances got from a month's start to its end."""
    return await month_summary(tx, ReportQuery(**filters))


@accounting.command()
@_AT_END_OF
@_BEFORE
@_TENANT
@_CURRENCY
@database_report
async def balances(tx: Transaction, **filters: Any) -> BalanceReport:
    """Show what tenants owe or have in credit, now or in the past."""
    return await balance_report(tx, await _as_of(tx, **filters))


@accounting.command()
@_AT_END_OF
@_BEFORE
@_TENANT
@_CURRENCY
@database_report
async def ageing(tx: Transaction, **filters: Any) -> AgeingReport:
    """Show what is owed by how long it is overdue, now or in the past."""
    return await ageing_report(tx, await _as_of(tx, **filters))


async def _as_of(tx: Transaction, end: str, **filters: Any) -> ReportQuery:
    return ReportQuery(end=parse_range("", end, (await get_settings(tx)).timezone)[1], **filters)
