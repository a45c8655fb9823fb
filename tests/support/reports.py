"""Accounting's exports, read back."""

from saltgate.billing.accounting.query import ReportQuery
from saltgate.billing.exports.reports import report_file
from tests.support.books import rows_of


async def exported(books, report, file_format, **query):
    parts = report_file(books.database, report, file_format, ReportQuery(**query)).parts
    return b"".join([part async for part in parts])


async def exported_rows(books, report, file_format="jsonl", **query):
    return rows_of(await exported(books, report, file_format, **query), file_format)
