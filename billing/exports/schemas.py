from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Protocol

Dataset = Literal["usage", "invoices"]
Format = Literal["csv", "jsonl", "parquet", "focus"]

# "code" is text that Saltgate chose, and "text" is what somebody typed. An "amount" is an `Amount`.
Kind = Literal["code", "text", "count", "amount", "time", "flag"]
Columns = Mapping[str, Kind]
Rows = Sequence[Sequence[Any]]
Batches = AsyncIterator[Rows]

BATCH = 2000


@dataclass(frozen=True)
class Selection:
    """The range is half-open."""

    tenant_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None


class Writer(Protocol):
    """A file is all that `write` returns, then what `finish` does."""

    def write(self, rows: Rows) -> bytes: ...

    def finish(self) -> bytes: ...
