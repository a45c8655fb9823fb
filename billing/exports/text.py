"""CSV and JSON Lines."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from saltgate.billing.core.amounts import encode_amount
from saltgate.billing.exports.schemas import ColumnKind, Columns, Rows

# Also after a semicolon, where the spreadsheets of much of Europe start a new cell.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_JSON = msgspec.json.Encoder(enc_hook=encode_amount)


@lru_cache(maxsize=4096)
def _inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", text)


def _rfc_3339(moment: datetime) -> str:
    return _JSON.encode(moment)[1:-1].decode()


_CELLS: Mapping[ColumnKind, Callable[[Any], str]] = {
    "text": _inert,
    "time": _rfc_3339,
    "flag": lambda flag: "true" if flag else "false",
}


class CsvWriter:
    def __init__(self, columns: Columns) -> None:
        self._cells = [_CELLS.get(kind) for kind in columns.values()]
        self._unwritten = _csv([list(columns)])

    def write(self, rows: Rows) -> bytes:
        columns = (
            [value if value is None else cell(value) for value in values] if cell else values
            for cell, values in zip(self._cells, zip(*rows, strict=True), strict=True)
        )
        return self.finish() + _csv(zip(*columns, strict=True))

    def finish(self) -> bytes:
        unwritten, self._unwritten = self._unwritten, b""
        return unwritten


class JsonLinesWriter:
    def __init__(self, columns: Columns) -> None:
        self._line = msgspec.defstruct("Line", list(columns))

    def write(self, rows: Rows) -> bytes:
        return _JSON.encode_lines([self._line(*row) for row in rows])

    def finish(self) -> bytes:
        return b""


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()
