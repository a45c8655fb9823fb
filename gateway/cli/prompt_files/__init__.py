"""Reads a file of prompts: text, JSON Lines or CSV."""

import re
import unicodedata
from pathlib import Path
from typing import BinaryIO

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.text import decode_text
from saltgate.engine.text.chat import Message
from saltgate.gateway.cli.prompt_files.names import prompt_field
from saltgate.gateway.cli.prompt_files.records import conversations_in_json
from saltgate.gateway.cli.prompt_files.tables import has_header, prompts_in_table

_NOT_TEXT = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b"
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


def read_prompts(file: BinaryIO, column: str | None = None) -> list[list[Message]]:
    """Conversations that end with the user's turn. Raises `InvalidInputError`, which names the file."""
    try:
        if conversations := _conversations(_text_of(file.read()), Path(file.name).suffix.lower(), column):
            return conversations
        raise InvalidInputError("The file has no prompts.")
    except InvalidInputError as error:
        raise InvalidInputError(f"{file.name}: {error}") from None


def _text_of(content: bytes) -> str:
    if content.startswith(_NOT_TEXT):
        raise InvalidInputError("This is a workbook, an archive or Parquet; save it as CSV or JSON Lines.")
    # Excel's plain "CSV" is Windows-1252. Old Windows tools end a file with Ctrl-Z.
    text = decode_text(content.removesuffix(b"\n\x1a"), "Windows-1252").rstrip("\x1a") if content else ""
    text = unicodedata.normalize("NFC", text)
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")  # files that were joined have a mark each


def _conversations(text: str, suffix: str, column: str | None) -> list[list[Message]]:
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return conversations_in_json(text, column)
    if suffix in (".csv", ".tsv") or column or has_header(text):
        prompts = prompts_in_table(text, column)
    else:
        prompts = [line.strip() for line in text.split("\n") if line.strip() and not prompt_field([line])]
    return [[{"role": "user", "content": prompt}] for prompt in prompts]
