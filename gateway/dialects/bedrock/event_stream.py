"""Amazon's binary event stream."""

import struct
import zlib
from functools import cache

import msgspec

from saltgate.engine.text.chat import Json
from saltgate.gateway.errors import ApiError

MEDIA_TYPE = "application/vnd.amazon.eventstream"

TypedEvent = tuple[str, Json]

_STRING = 7
_FRAMING_BYTES = 16  # two lengths and two checksums


def event_frame(event: TypedEvent) -> bytes:
    return _frame(_head("event", event[0]), event[1])


def exception_frame(error: ApiError) -> bytes:
    kind = "serviceUnavailableException" if error.status == 503 else "modelStreamErrorException"
    return _frame(_head("exception", kind), {"message": str(error)})


@cache
def _head(message_type: str, kind: str) -> bytes:
    headers = {
        ":message-type": message_type,
        f":{message_type}-type": kind,
        ":content-type": "application/json",
    }
    return b"".join(_header(*pair) for pair in headers.items())


def _frame(head: bytes, payload: Json) -> bytes:
    body = msgspec.json.encode(payload)
    prelude = _checked(struct.pack(">II", _FRAMING_BYTES + len(head) + len(body), len(head)))
    return _checked(prelude + head + body)


def _header(name: str, value: str) -> bytes:
    return bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()


def _checked(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
