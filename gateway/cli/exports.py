"""A command for each export, with the filters that apply to it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from saltgate.billing.accounting.figures import Figure
from saltgate.billing.accounting.query import Age, ReportQuery
from saltgate.billing.accounts.repository import tenant_id_of
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.reports import Report, ReportFormat, file_types_of, report_file
from saltgate.billing.exports.schemas import ExportFile, Format, Selection
from saltgate.billing.exports.service import FILE_TYPES, FileType, export_file
from saltgate.billing.invoices.listing import InvoiceFilter
from saltgate.billing.ledger.payments import PaymentKind, PaymentMethod
from saltgate.billing.metering.filters import Miss, RecordFilter
from saltgate.billing.metering.query import parse_range
from saltgate.billing.metering.schemas import RecordStatus
from saltgate.gateway.cli.files import OUTPUT, format_by_name, writing
from saltgate.gateway.cli.jobs import database_command
from saltgate.gateway.cli.options import invoice_filter_options
from saltgate.gateway.cli.settings import choice_of, together

Name = TypeVar("Name", bound=str)
Option = Callable[[Any], Any]

_UNTIL: Option = together(
    click.option("--to", "end", default="", metavar="TIME", help="Or a date. Not included."),
    click.option(
        "--timezone", default="", help="Of dates, and of times without an offset.  [default: billing's]"
    ),
)
_RANGE: Option = together(
    click.option("--from", "start", default="", metavar="TIME", help="Or a date."), _UNTIL
)


@click.group()
def export() -> None:
    """Write usage, invoices or the books to a file."""


def _add_command(
    name: str,
    about: str,
    file_types: Mapping[Name, FileType],
    make: Callable[[Database, Name, Selection, dict[str, Any]], ExportFile],
    *options: Option,
) -> None:
    """`make` takes the tenant and range that were chosen, and the values of the other `options`."""

    @export.command(name, help=about)
    @click.option(
        "--format",
        "file_format",
        type=click.Choice(list(file_types)),
        help="[default: by the file's name, or csv]",
    )
    @click.option("--tenant", help="Only this one's: an id or a name.")
    @together(*options)
    @click.option("--output", "-o", type=OUTPUT, default="-", help="A file.  [default: standard output]")
    @database_command
    async def command(
        database: Database, file_format: Name | None, tenant: str | None, output: Path, **filters: Any
    ) -> None:
        start, end, timezone = (filters.pop(one, "") for one in ("start", "end", "timezone"))
        async with database.read() as tx:
            tenant_id = None if tenant is None else await tenant_id_of(tx, tenant)
            timezone = timezone or (await get_calendar(tx)).month_of(tx.now).timezone
        selection = Selection(tenant_id, *parse_range(start, end, timezone))
        by_suffix = {kind.suffix: one for one, kind in file_types.items()}
        file_format = file_format or format_by_name(output, by_suffix) or by_suffix[".csv"]
        with writing(output) as file:
            async for part in make(database, file_format, selection, filters).parts:
                file.write(part)


def _usage(database: Database, file_format: Format, chosen: Selection, filters: dict[str, Any]) -> ExportFile:
    return export_file(database, "usage", file_format, replace(chosen, records=RecordFilter(**filters)))


def _invoices(
    database: Database, file_format: Format, chosen: Selection, filters: dict[str, Any]
) -> ExportFile:
    return export_file(database, "invoices", file_format, replace(chosen, invoices=InvoiceFilter(**filters)))


def _add_report(report: Report, about: str, *options: Option) -> None:
    def make(
        database: Database, file_format: ReportFormat, chosen: Selection, filters: dict[str, Any]
    ) -> ExportFile:
        query = ReportQuery(tenant_id=chosen.tenant_id, start=chosen.start, end=chosen.end, **filters)
        return report_file(database, report, file_format, query)

    month = click.option("--month", metavar="YYYY-MM", help="A billing month.")
    currency = click.option("--currency", help="Only tenants in this one.")
    _add_command(report, about, file_types_of(report), make, month, currency, *options)


_add_command(
    "usage",
    "Requests, chosen by when they were admitted.",
    FILE_TYPES,
    _usage,
    _RANGE,
    click.option("--model", help="Only this one's."),
    click.option("--key", "key_id", metavar="KEY_ID", help="Only this one's."),
    click.option("--end-user", help="Only this one's."),
    click.option("--tag", help="Only those with this one."),
    click.option("--member", help="Only those that this one served."),
    click.option("--status", type=choice_of(RecordStatus)),
    click.option("--error", metavar="CODE", help="Only those that ended with this one."),
    click.option("--miss", type=choice_of(Miss), help="Only those that missed the cache for this reason."),
)
_add_command(
    "invoices",
    "Invoices' and credit notes' lines, by their date of issue.",
    FILE_TYPES,
    _invoices,
    _RANGE,
    invoice_filter_options,
)
_add_report("summary", "A month's summary by tenant. By default, this month's.")
_add_report("balances", "Each tenant's balances: now, at the end of --month, or before --to.", _UNTIL)
_add_report("ageing", "What each tenant owes, by how long it is overdue.", _UNTIL)
_add_report(
    "receivables", "The unpaid invoices in the ageing.", _UNTIL, click.option("--age", type=choice_of(Age))
)
_add_report(
    "movements",
    "The rows behind a figure of the summary.",
    _RANGE,
    click.option("--figure", type=choice_of(Figure), default="balance", show_default=True),
)
_add_report(
    "payments",
    "Payments, credits, refunds and their reversals.",
    _RANGE,
    click.option("--kind", type=choice_of(PaymentKind), help="[default: all but write-offs]"),
    click.option("--method", type=choice_of(PaymentMethod)),
)
_add_report("journal", "The ledger as a double-entry journal, also for hledger.", _RANGE)
