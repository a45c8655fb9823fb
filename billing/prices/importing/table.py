"""Finds the table in a file."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.text import decode_text
from saltgate.billing.prices.meters import unit_meters

RATES = "input", "output", "cache_read"
WRITE_PREFIX = "cache_write_"
MOST_ROWS = 2000

_REQUIRED = "model", "input"
_OPTIONAL = "tenant", "currency", "effective_from", "min_cache_tokens", "implicit_ttl", "notes"
_ALIASES = {"tenant_id": "tenant"} | dict.fromkeys(("note", "comment", "comments", "remarks"), "notes")
_DELIMITERS = ",;\t|"
_MOST_ROWS_ABOVE_HEADER = 50
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Row(NamedTuple):
    """A row of the file. `cells` are by column, without the empty ones. `strays` lie under no heading."""

    number: int
    cells: dict[str, str]
    strays: list[str]


class Table(NamedTuple):
    delimiter: str
    rows: list[Row]


def read_table(content: bytes) -> Table:
    if content.startswith(_WORKBOOKS):
        raise InvalidInputError("This is a workbook; save its sheet as CSV.")
    # Excel's plain "CSV" is Windows-1252. Old Windows tools end a file with Ctrl-Z.
    text = decode_text(content.removesuffix(b"\n\x1a"), "Windows-1252").rstrip("\x1a")
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise InvalidInputError(
            "The file has characters that were lost (\ufffd); save it again as CSV UTF-8."
        )
    text = re.sub(r'\A"?sep=.\W*?(\r\n?|\n)', "", text)  # Excel's hint, which it shows as no row
    for delimiter in _DELIMITERS:
        records = _records(text, delimiter)
        for number, cells in islice(records, _MOST_ROWS_ABOVE_HEADER):
            if "model" in (header := list(map(_column_name, cells))) and len(cells) > 1:
                _check_header(number, header, cells)
                return Table(delimiter, _rows(records, header))
    raise InvalidInputError(f"The file has no header row with the columns model, {', '.join(RATES)}.")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text + "\n\n", newline="")  # so the last record is empty, unless a quote stays open
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [_as_shown(cell) for cell in cells]
    except csv.Error as error:
        raise InvalidInputError(f"Row {number + 1} is not CSV: {error}.") from None
    if cells:
        raise InvalidInputError(f"Row {number} opens a quote that is never closed.")


def _as_shown(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b").strip()
    return forced[1] if (forced := re.fullmatch(r'="(.*)"', cell)) else cell


def _column_name(heading: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).lower()))
    return _ALIASES.get(name, name)


def _check_header(number: int, header: list[str], headings: list[str]) -> None:
    named = *_REQUIRED, *RATES, *_OPTIONAL, *unit_meters()
    for name, heading in zip(header, headings, strict=True):
        if name and name not in named and not name.startswith(WRITE_PREFIX):
            known = ", ".join(("model", *RATES, f"{WRITE_PREFIX}<ttl>", *unit_meters(), *_OPTIONAL))
            raise InvalidInputError(f"Row {number}: there is no column {heading[:80]!r}. They are {known}.")
        if name and header.count(name) > 1:
            raise InvalidInputError(f"Row {number}: the column {name} is there twice.")
    # A list of only embedding and reranking models needs no other rate than input.
    needed = ("model", *RATES) if {*RATES} & {*header} != {"input"} else _REQUIRED
    if missing := [name for name in needed if name not in header]:
        raise InvalidInputError(f"Row {number}: the header lacks {', '.join(missing)}.")


def _rows(records: Iterator[tuple[int, list[str]]], header: list[str]) -> list[Row]:
    rows = []
    for number, cells in records:
        if any(cells) and list(map(_column_name, cells)) != header:  # files that were joined repeat it
            filled = [(name, cell) for name, cell in zip_longest(header, cells) if cell]
            strays = [cell for name, cell in filled if not name]
            rows.append(Row(number, {name: cell for name, cell in filled if name}, strays))
        if len(rows) > MOST_ROWS:
            raise InvalidInputError(f"The file has more than {MOST_ROWS:,} prices; split it.")
    if not rows:
        raise InvalidInputError("The file has a header, but no prices below it.")
    return rows
