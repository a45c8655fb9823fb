import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports import focus, invoices, usage
from saltgate.billing.exports.schemas import Batches, Columns, Dataset, ExportFile, Format, Selection, Writer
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

    def file(self, stem: str, columns: Columns, batches: Batches) -> ExportFile:
        return ExportFile(stem + self.suffix, self.media_type, self._parts(columns, batches))

    async def _parts(self, columns: Columns, batches: Batches) -> AsyncIterator[bytes]:
        writer = await asyncio.to_thread(self.writer, columns)
        async for rows in batches:
            if rows:
                yield await asyncio.to_thread(writer.write, rows)
        yield await asyncio.to_thread(writer.finish)


def _parquet_writer(columns: Columns) -> Writer:
    from saltgate.billing.exports import parquet  # pyarrow is large, and most workers never need it

    return parquet.ParquetWriter(columns)


FILE_TYPES: dict[Format, FileType] = {
    "csv": FileType(".csv", "text/csv; charset=utf-8", CsvWriter),
    "jsonl": FileType(".jsonl", "application/x-ndjson", JsonLinesWriter),
    "parquet": FileType(".parquet", "application/vnd.apache.parquet", _parquet_writer),
    "focus": FileType(".focus.csv", "text/csv; charset=utf-8", CsvWriter),
}


def export_file(
    database: Database, dataset: Dataset, file_format: Format, selection: Selection
) -> ExportFile:
    columns, rows_of = (_FOCUS if file_format == "focus" else _PLAIN)[dataset]

    async def batches() -> Batches:
        if selection.tenant_id:
            async with database.read() as tx:
                await get_tenant(tx, selection.tenant_id)
        async for rows in rows_of(database, selection):
            yield rows

    return FILE_TYPES[file_format].file(dataset, columns, batches())
