"""JSON bodies as people send them: under any content type, with a byte order mark, or as UTF-16."""

import json
from decimal import Decimal
from typing import Any, ClassVar

import msgspec
import numpy as np
from litestar import Request
from litestar.types import Scope

from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness import requester
from saltgate.gateway.http.headers import header

MAX_BODY_BYTES = 16 * 1024 * 1024
MAX_NESTING = 64
# Decoding holds the interpreter lock, for a time that grows with the number of values. These bound it.
MAX_BRACKETS = 200_000
MAX_COMMAS = 1_000_000

_PARSED_INLINE_BYTES = 64 * 1024
_FEW_VALUES = 8192
_SHORT_BYTES = 4096
_LEGACY_CHARSETS = {"iso-8859-1", "latin1", "latin-1", "windows-1252", "cp1252"}
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"
_WAS_READ = "body_was_read"


def has_unread_body(scope: Scope) -> bool:
    has_body = header(scope, b"content-length") not in (None, "0") or header(scope, b"transfer-encoding")
    return bool(has_body) and _WAS_READ not in scope["state"]


def note_body_was_read(scope: Scope) -> None:
    scope["state"][_WAS_READ] = True


class JsonRequest(Request[Any, Any, Any]):
    """A request whose body is one JSON object of bounded size and depth. Anything else is an `ApiError`."""

    decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder()
    _received = b""

    async def body(self) -> bytes:
        """No body is the same as an empty object, so the error names the field that is missing."""
        if self._received:
            return self._received
        # Litestar's own way parses all the headers first, which is slow.
        declared = int(header(self.scope, b"content-length") or 0)
        parts, size, has_more = [], 0, True
        while has_more and max(size, declared) <= MAX_BODY_BYTES:
            message = await self.receive()
            assert message["type"] == "http.request"  # `Slot` raises if the client has left
            parts.append(message["body"])
            size, has_more = size + len(message["body"]), message.get("more_body", False)
        if has_more or size > MAX_BODY_BYTES:
            raise ApiError(413, "request_too_large", f"The request body is over {MAX_BODY_BYTES >> 20} MiB.")
        note_body_was_read(self.scope)
        self._received = b"".join(parts) or b"{}"
        return self._received

    async def json(self) -> dict[str, Any]:
        if (encoding := header(self.scope, b"content-encoding") or "identity") != "identity":
            raise ApiError(415, "unsupported_encoding", f"Send the body uncompressed, not as {encoding!r}.")
        has_options = ";" in (header(self.scope, b"content-type") or "")
        charset = self.content_type[1].get("charset", "").lower() if has_options else ""
        if len(body := await self.body()) <= _PARSED_INLINE_BYTES:
            return _parse(body, charset, self.decoder)
        asker = requester.current()
        asker.is_mostly_text = (
            len(body) <= requester.INLINE_TEXT_BYTES and _count(body, b"{[,") <= _FEW_VALUES
        )
        if asker.is_mostly_text and asker.may_use_the_loop:
            return _parse(body, charset, self.decoder)
        return await asker.in_thread(lambda: _parse(body, charset, self.decoder))


def _exact_number(text: str) -> Decimal | int:
    whole, _, fraction = text.partition(".")
    return int(whole) if set(fraction) == {"0"} else Decimal(text)  # 1024.0 is a count as well


class ExactJsonRequest(JsonRequest):
    """A request with money in its body, whose fractions are decoded as decimals and never as floats."""

    decoder = msgspec.json.Decoder(float_hook=_exact_number)


def parse_object(text: bytes) -> dict[str, Any]:
    """Decode a JSON object that a body or a file carries, within a body's bounds. Raises `ApiError`."""
    return _parse(text, "", JsonRequest.decoder)


def _parse(body: bytes, charset: str, decoder: msgspec.json.Decoder[Any]) -> dict[str, Any]:
    brackets = _count(body, b"{[")
    if brackets > MAX_BRACKETS or (len(body) > MAX_COMMAS and _count(body, b",") > MAX_COMMAS):
        raise _bad_body(f"has more than {MAX_BRACKETS:,} opening brackets or {MAX_COMMAS:,} commas")
    try:
        document = decoder.decode(
            body.decode("cp1252" if charset in _LEGACY_CHARSETS else json.detect_encoding(body))
        )
    except UnicodeError as error:
        raise _bad_body(
            f"is not valid UTF-8; send it so, or name its charset in Content-Type ({error})"
        ) from None
    except RecursionError:
        raise _bad_body(_TOO_DEEP) from None
    except (msgspec.DecodeError, ArithmeticError) as error:
        raise _bad_body(f"is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise _bad_body("must be a JSON object")
    if brackets > MAX_NESTING:
        _check_nesting(document)
    return document


def _count(body: bytes, characters: bytes) -> int:
    if len(body) <= _SHORT_BYTES:
        return sum(map(body.count, characters))
    codes = np.frombuffer(body, np.uint8)  # ten times as fast, once it has begun
    return sum(int(np.count_nonzero(codes == character)) for character in characters)


def _check_nesting(document: dict[str, Any]) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise _bad_body(_TOO_DEEP)


def _bad_body(problem: str) -> ApiError:
    return ApiError(400, "invalid_json", f"The request body {problem}.")
