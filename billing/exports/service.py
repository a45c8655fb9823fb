import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports import focus, invoices, usage
from saltgate.billing.exports.schemas import Columns, Dataset, Format, Selection, Writer
from saltgate.billing.exports.text import CsvWriter, JsonLinesWriter

_PLAIN = {"usage": (usage.COLUMNS, usage.usage_rows), "invoices": (invoices.COLUMNS, invoices.invoice_rows)}
_FOCUS = {
    "usage": (focus.USAGE_COLUMNS, focus.usage_rows),
    "invoices": (focus.INVOICE_COLUMNS, focus.invoice_rows),
}


class FileType(NamedTuple):
    suffix: str
    media_type: str
    writer: Callable[[Columns], Writer]


def _parquet_writer(columns: Columns) -> Writer:
    from saltgate.billing.exports import parquet  # pyarrow is large, and most workers never need it

    return parquet.ParquetWriter(columns)


FILE_TYPES: dict[Format, FileType] = {
    "csv": FileType(".csv", "text/csv; charset=utf-8", CsvWriter),
    "jsonl": FileType(".jsonl", "application/x-ndjson", JsonLinesWriter),
    "parquet": FileType(".parquet", "application/vnd.apache.parquet", _parquet_writer),
    "focus": FileType(".focus.csv", "text/csv; charset=utf-8", CsvWriter),
}


async def export(
    database: Database, dataset: Dataset, file_format: Format, selection: Selection
) -> AsyncIterator[bytes]:
    """Yield the file's bytes in parts: at least one, and some may be empty."""
    if selection.tenant_id:
        async with database.read() as tx:
            await get_tenant(tx, selection.tenant_id)
    columns, batches = (_FOCUS if file_format == "focus" else _PLAIN)[dataset]
    writer = await asyncio.to_thread(FILE_TYPES[file_format].writer, columns)
    async for rows in batches(database, selection):
        if rows:
            yield await asyncio.to_thread(writer.write, rows)
    yield await asyncio.to_thread(writer.finish)
