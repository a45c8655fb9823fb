"""The column of prompts in a CSV file, with a header or without."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import NamedTuple

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.cli.prompt_files.names import plain, prompt_field, with_input

_DELIMITERS = "\t;,|"
_ONE_COLUMN = "\0"  # a delimiter that no text has, since a lone column's commas are often not quoted
_FIRST_ROWS = 50
_LONGEST_HEADING = 4  # words
_REGULAR_SHARE = 0.8


class _Header(NamedTuple):
    delimiter: str
    number: int
    cells: list[str]
    field: str


def has_header(text: str) -> bool:
    """Whether its first line names several columns, of which one holds prompts."""
    header = _header(text.lstrip().partition("\n")[0], None)
    return bool(header and len(header.cells) > 1)


def prompts_in_table(text: str, column: str | None) -> list[str]:
    """`column` is a heading, or a number from 1."""
    text = re.sub(r'\A"?sep=.\W*?\n', "", text)  # Excel's hint, which it shows as no row
    number = int(column) if column and re.fullmatch(r"[1-9][0-9]{0,3}", column) else None
    if not number and (header := _header(text, column)):
        return _below(header, text)
    if column and not number:
        raise InvalidInputError(f"No header row has the column {column!r}.")
    delimiter, width = _shape(text)
    rows = [(at, cells) for at, cells in _rows(text, delimiter) if len(cells) >= width]  # titles have fewer
    for at, cells in rows:
        _check_width(at, cells, width)
    if number and number > width:
        raise InvalidInputError(f"There is no column {number}; the file has {width}.")
    index = number - 1 if number else _column_of_prose([cells for _, cells in rows], width)
    return [cells[index] for _, cells in rows if cells[index] and not prompt_field([cells[index]])]


def _header(text: str, column: str | None) -> _Header | None:
    for delimiter in (*_DELIMITERS, _ONE_COLUMN):
        for number, cells in _first_rows(text, delimiter):
            is_divided = len(cells) > 1 or delimiter == _ONE_COLUMN
            could_be = is_divided and all(len(cell.split()) <= _LONGEST_HEADING for cell in cells)
            # A row that begins with its number is data, even if its category is "question" or "chat".
            if could_be and not cells[0].isdigit() and (field := prompt_field(cells, column)):
                return _Header(delimiter, number, cells, field)
    return None


def _below(header: _Header, text: str) -> list[str]:
    prompts = []
    for number, cells in _rows(text, header.delimiter):
        if number > header.number and list(map(plain, cells)) != list(map(plain, header.cells)):
            _check_width(number, cells, len(header.cells))
            values: dict[str, object] = {header.field: ""} | dict(zip(header.cells, cells, strict=False))
            prompts.append(str(with_input(header.field, values)))
    return list(filter(None, prompts))


def _shape(text: str) -> tuple[str, int]:
    """The delimiter that gives nearly all rows the same number of cells, and that number."""
    for delimiter in _DELIMITERS:
        lengths = [len(cells) for _, cells in _first_rows(text, delimiter)]
        widths = Counter(dropwhile(lambda length: length == 1, lengths))  # those are titles
        for width, count in widths.most_common(1):
            if width > 1 and count >= max(_REGULAR_SHARE * widths.total(), len(lengths) / 2 + 0.5):
                return delimiter, width
    return _ONE_COLUMN, 1


def _column_of_prose(rows: list[list[str]], width: int) -> int:
    prose = [at for at in range(width) if 2 * sum(len(cells[at].split()) > 2 for cells in rows) > len(rows)]
    if width > 1 and len(prose) != 1:
        raise InvalidInputError(
            f"The file has {width} columns, and no header that says which holds the prompts. "
            "Give its heading or its number with --column, or name the file .txt if each line is one prompt."
        )
    return prose[0] if prose else 0


def _check_width(number: int, cells: list[str], width: int) -> None:
    if any(cells[width:]):
        raise InvalidInputError(
            f"Row {number} has more than {width} cells; quote a prompt that holds the separator."
        )


def _first_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """For trying a delimiter. With a wrong one, quotes need not pair up."""
    rows = []
    with suppress(csv.Error):
        for number, cells in enumerate(islice(_reader(text, delimiter), _FIRST_ROWS), 1):
            rows.append((number, [cell.strip() for cell in cells]))
    return [(number, cells) for number, cells in rows if any(cells)]


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Those that are not empty, with their numbers."""
    rows: list[list[str]] = []
    try:
        rows.extend(_reader(text + "\n\n", delimiter))  # so the last is empty, unless a quote stays open
    except csv.Error as error:
        raise InvalidInputError(f"Row {len(rows) + 1} is not CSV: {error}.") from None
    if rows[-1]:
        raise InvalidInputError(f"Row {len(rows)} opens a quote that is never closed.")
    stripped = ([cell.strip() for cell in cells] for cells in rows)
    return [(number, cells) for number, cells in enumerate(stripped, 1) if any(map(plain, cells))]


def _reader(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
