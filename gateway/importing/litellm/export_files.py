"""Reads an export's records, from the JSON of LiteLLM's API or from psql's JSON or CSV."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.importing.litellm.values import read_text

_MOST_BYTES = 2**28
_SPACE = re.compile(r"\s*")
_ROW_COUNT = re.compile(r"\(\d+ rows?\)")
_ID_COLUMN = re.compile(r"\b(token|(team|user|budget|project|organization)[ _]id)\b", re.IGNORECASE)


def documents_in(path: Path) -> Iterator[tuple[str, object]]:
    """Each JSON document or CSV row, with its place."""
    if not (text := read_text(path, _MOST_BYTES)).strip():
        raise InvalidInputError(f"{path} is empty. Export it again, or leave it out if it has no rows.")
    return _json_documents(path, text) if text.lstrip()[0] in "[{" else _csv_rows(path, text)


def _json_documents(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """There are several where pages were appended to one file, or psql printed a row on each line."""
    decoder, end, line, last = json.JSONDecoder(), 0, 1, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, last = line + text.count("\n", last, start), start
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidInputError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise InvalidInputError(f"{path}, line {line}: a value is too long or too deep") from None
        yield (f"{path}, line {line}" if line > 1 else str(path)), document


def _csv_rows(path: Path, text: str) -> Iterator[tuple[str, object]]:
    header_line = next(filter(_ID_COLUMN.search, text.splitlines()), "")
    delimiter = max(",;\t", key=header_line.count)
    if delimiter not in header_line:
        raise InvalidInputError(
            f"{path} is neither JSON nor CSV with LiteLLM's columns; give psql --csv, or -At for JSON"
        )
    reader, header = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True), list[str]()
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            place, filled = f"{path}, line {reader.line_num}", list(filter(None, cells))
            if any(map(_ID_COLUMN.fullmatch, cells)):  # again where tables were appended to one file
                header = [cell.lower().replace(" ", "_") for cell in cells]
                if len(set(filter(None, header))) < len(filled):
                    raise InvalidInputError(f"{place}: two columns have one name; export each table alone")
            elif header and filled and not _ROW_COUNT.fullmatch("".join(filled)):
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise InvalidInputError(f"{place}: it has {len(cells)} cells, for {len(header)} columns")
                yield place, {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InvalidInputError(f"{path}, line {reader.line_num}: this is not CSV: {error}") from None
    if not header:
        raise InvalidInputError(f"{path} is neither JSON nor CSV with LiteLLM's columns")
