"""Accounting's reports as files. Each has the rows and fields that the API gives for it."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Literal, NamedTuple, get_type_hints

from msgspec import Struct
from msgspec.structs import astuple

from saltgate.billing.accounting.ageing import Ageing, Receivable, ageing_report
from saltgate.billing.accounting.balances import Balance, balance_report
from saltgate.billing.accounting.journal import Posting, daily_postings
from saltgate.billing.accounting.movements import Movement, daily_movements
from saltgate.billing.accounting.query import ReportQuery, Scope
from saltgate.billing.accounting.summary import Summary, month_summary
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.hledger import HledgerWriter
from saltgate.billing.exports.schemas import BATCH, Batches, ColumnKind, Columns, ExportFile, Rows
from saltgate.billing.exports.service import FILE_TYPES, FileType
from saltgate.billing.ledger.payments import Payment, PaymentFilter, payments

Report = Literal["summary", "ageing", "receivables", "balances", "movements", "payments", "journal"]
ReportFormat = Literal["csv", "jsonl", "parquet", "hledger"]

_HLEDGER = FileType(".journal", "text/plain; charset=utf-8", lambda _: HledgerWriter())


class _Layout(NamedTuple):
    columns: Columns
    batches: Callable[[Database, ReportQuery], Batches]


def file_types_of(report: Report) -> dict[ReportFormat, FileType]:
    types: dict[ReportFormat, FileType] = {name: FILE_TYPES[name] for name in ("csv", "jsonl", "parquet")}
    return types | {"hledger": _HLEDGER} if report == "journal" else types


def report_file(
    database: Database, report: Report, file_format: ReportFormat, query: ReportQuery
) -> ExportFile:
    if (file_type := file_types_of(report).get(file_format)) is None:
        raise InvalidInputError.of("format", f"can be {file_format} only for the journal.")
    columns, batches = _LAYOUTS[report]
    return file_type.file(report, columns, batches(database, query))


async def _summary_rows(database: Database, query: ReportQuery) -> Batches:
    async with database.snapshot() as tx:
        summary = await month_summary(tx, query)
    yield _rows(summary.data, summary.month)


async def _ageing_rows(database: Database, query: ReportQuery) -> Batches:
    query.take_only("the ageing by tenant", "to")
    async with database.snapshot() as tx:
        report = await ageing_report(tx, query)
    yield _rows(report.data, report.as_of)


async def _receivable_rows(database: Database, query: ReportQuery) -> Batches:
    async with database.snapshot() as tx:
        report = await ageing_report(tx, query)
    yield _rows(report.invoices, report.as_of)


async def _balance_rows(database: Database, query: ReportQuery) -> Batches:
    async with database.snapshot() as tx:
        report = await balance_report(tx, query)
    yield _rows(report.data, report.as_of)


async def _movement_rows(database: Database, query: ReportQuery) -> Batches:
    query.take_only("movements", "from", "to", "figure")
    async with database.snapshot() as tx:
        scope = await Scope.of(tx, query)
    async for movements in daily_movements(database, scope, query.figure or "balance"):
        yield _rows(movements)


async def _payment_rows(database: Database, query: ReportQuery) -> Batches:
    query.take_only("payments", "from", "to", "kind", "method", "invoice_id")
    async with database.snapshot() as tx:
        scope = await Scope.of(tx, query)
    which = PaymentFilter(query.tenant_id, query.kind, query.method, query.invoice_id, scope.start, scope.end)
    async for batch in database.batches(payments, Payment, *which.where, size=BATCH):
        yield [
            (scope.calendar.day_of(one.created_at).name, scope.customers[one.tenant_id].name, *astuple(one))
            for one in batch
            if one.tenant_id in scope.customers
        ]


def _rows(structs: Iterable[Struct], *first: object) -> Rows:
    return [(*first, *astuple(one)) for one in structs]


def _columns(row: type, **first: ColumnKind) -> Columns:
    """A column for each field. Any that is neither a number nor a time may have been typed by somebody."""
    kinds: dict[object, ColumnKind] = {
        Amount: "amount",
        datetime: "time",
        datetime | None: "time",
        int: "count",
    }
    return first | {name: kinds.get(hint, "text") for name, hint in get_type_hints(row).items()}


_LAYOUTS: dict[Report, _Layout] = {
    "summary": _Layout(_columns(Summary, month="code"), _summary_rows),
    "ageing": _Layout(_columns(Ageing, as_of="time"), _ageing_rows),
    "receivables": _Layout(_columns(Receivable, as_of="time"), _receivable_rows),
    "balances": _Layout(_columns(Balance, as_of="time"), _balance_rows),
    "movements": _Layout(_columns(Movement), _movement_rows),
    "payments": _Layout(_columns(Payment, date="code", tenant_name="text"), _payment_rows),
    "journal": _Layout(_columns(Posting), daily_postings),
}
