"""The raw bytes that each token stands for, which `tokenizers` does not offer."""

import re
from collections.abc import Callable
from typing import Any

from engine.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def spelling_of(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    """How to read the vocabulary entries of a tokenizer, given the `decoder` of its tokenizer.json."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        return _byte_level
    if kinds & {"ByteFallback", "Metaspace", "Replace"}:
        return _sentencepiece
    raise ModelError("the tokenizer is neither byte-level nor SentencePiece-style, so it is not supported")


def _byte_level_alphabet() -> dict[str, bytes]:
    # Printable Latin-1 bytes stand for themselves; the others take the code points from 256 on.
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


def _byte_level(entry: str) -> bytes:
    return b"".join(_ALPHABET.get(character) or character.encode() for character in entry)


def _sentencepiece(entry: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(entry):
        return bytes.fromhex(byte[1])
    return entry.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
