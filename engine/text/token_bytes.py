"""The raw bytes that each token stands for, which `tokenizers` does not offer."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from saltgate.engine.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenDecoder(NamedTuple):
    """`read` turns a vocabulary's entry into bytes. If it `drops_first_space`, that space is padding."""

    read: Callable[[str], bytes]
    drops_first_space: bool = False


def decoder_of(decoder: dict[str, Any] | None) -> TokenDecoder:
    """Builds a `TokenDecoder` from the `decoder` of a tokenizer.json."""
    steps = {step["type"]: step for step in (decoder.get("decoders", [decoder]) if decoder else [])}
    if "ByteLevel" in steps:
        return TokenDecoder(_byte_level)
    if not steps.keys() & {"ByteFallback", "Metaspace", "Replace"}:
        raise ModelError(
            "the tokenizer is neither byte-level nor SentencePiece-style, so it is not supported"
        )
    metaspace = steps.get("Metaspace")
    is_padded = metaspace and metaspace.get("add_prefix_space", metaspace.get("prepend_scheme") != "never")
    drops_first_space = bool(is_padded or steps.get("Strip", {}).get("start"))
    return TokenDecoder(_with_byte_tokens if "ByteFallback" in steps else _sentencepiece, drops_first_space)


def _byte_level_alphabet() -> dict[str, bytes]:
    # Printable Latin-1 bytes stand for themselves; the others take the code points from 256 on.
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()
_CHARACTERS = {byte[0]: character for character, byte in _ALPHABET.items()}


def in_byte_level_alphabet(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTERS)


def _byte_level(entry: str) -> bytes:
    try:
        return b"".join([_ALPHABET[character] for character in entry])
    except KeyError:  # an added token, which is written as it is
        return entry.encode()


def _with_byte_tokens(entry: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(entry)) else _sentencepiece(entry)


def _sentencepiece(entry: str) -> bytes:
    return entry.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
