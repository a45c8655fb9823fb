"""Amazon's binary event stream."""

import struct
import zlib

import msgspec

from saltgate.engine.text.chat import Json
from saltgate.gateway.errors import ApiError

MEDIA_TYPE = "application/vnd.amazon.eventstream"

_STRING = 7
_FRAMING_BYTES = 16  # two lengths and two checksums


def event_frame(event: tuple[str, Json]) -> bytes:
    return _frame({":message-type": "event", ":event-type": event[0]}, event[1])


def exception_frame(error: ApiError) -> bytes:
    kind = "serviceUnavailableException" if error.status == 503 else "modelStreamErrorException"
    return _frame({":message-type": "exception", ":exception-type": kind}, {"message": str(error)})


def _frame(headers: dict[str, str], payload: Json) -> bytes:
    head = b"".join(_header(*pair) for pair in (headers | {":content-type": "application/json"}).items())
    body = msgspec.json.encode(payload)
    prelude = _checked(struct.pack(">II", _FRAMING_BYTES + len(head) + len(body), len(head)))
    return _checked(prelude + head + body)


def _header(name: str, value: str) -> bytes:
    return bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()


def _checked(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
