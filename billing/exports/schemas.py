from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from saltgate.billing.invoices.listing import ALL_INVOICES, InvoiceFilter
from saltgate.billing.metering.filters import ALL_RECORDS, RecordFilter
from saltgate.billing.prices.meters import unit_meters

Dataset = Literal["usage", "invoices"]
Format = Literal["csv", "jsonl", "parquet", "focus"]

# A column's kind: "code" is text that Saltgate chose, and "text" is what somebody typed.
ColumnKind = Literal["code", "text", "count", "amount", "time", "flag"]
Columns = Mapping[str, ColumnKind]
Rows = Sequence[Sequence[Any]]
Batches = AsyncIterator[Rows]

BATCH = 2000

UNIT_COLUMNS: Columns = {f"{name}_{meter.unit}": "count" for name, meter in unit_meters().items()}
"""A column for the quantity of each meter that is no token class. They come last, so no other moves."""


@dataclass(frozen=True)
class Selection:
    """What to export: one tenant or all, in a half-open range of time."""

    tenant_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    records: RecordFilter = ALL_RECORDS  # of usage
    invoices: InvoiceFilter = ALL_INVOICES


class ExportFile(NamedTuple):
    """A file that is made as its `parts` are read. There is at least one, and some may be empty."""

    name: str
    media_type: str
    parts: AsyncIterator[bytes]


class Writer(Protocol):
    """Encodes rows. The file is all that `write` returns, followed by what `finish` returns."""

    def write(self, rows: Rows) -> bytes: ...

    def finish(self) -> bytes: ...
