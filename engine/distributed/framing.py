"""The framing of every message between the engine and another process: a four-byte length, then a payload."""

from array import array
from collections.abc import Callable, Iterator

import msgspec

READ_SIZE = 1 << 20
"""How many bytes to ask a socket or a pipe for at once."""

_HEADER_SIZE = 4
_ARRAY_32, _UINT_32 = b"\xdd", 0xCE  # MessagePack's marks
_MARKED_NUMBER = [("mark", "u1"), ("number", ">u4")]


def _as_a_list(token_ids: object) -> msgspec.Raw:
    """An array of token ids as the list that its reader decodes, without making an object of each."""
    if not (isinstance(token_ids, array) and token_ids.typecode == "I"):
        raise NotImplementedError(f"cannot send a {type(token_ids).__name__}")
    import numpy as np  # not at the top: a server imports this module before it starts its workers

    items = np.empty(len(token_ids), _MARKED_NUMBER)
    items["mark"], items["number"] = _UINT_32, token_ids
    return msgspec.Raw(_ARRAY_32 + len(items).to_bytes(4) + items.tobytes())


_encoder = msgspec.msgpack.Encoder(enc_hook=_as_a_list)


def frame(message: object) -> bytes:
    """Encodes a message as one frame of MessagePack."""
    return frame_bytes(_encoder.encode(message))


def frame_bytes(payload: bytes) -> bytes:
    return len(payload).to_bytes(_HEADER_SIZE) + payload


class FrameReader:
    """Splits one stream of bytes into payloads. It does no I/O itself, so any kind of loop can use it."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Takes the stream's next bytes, and returns the payloads that are now complete."""
        self._buffer += data
        return iter(self._pop, None)

    def read(self, receive: Callable[[], bytes]) -> bytes:
        """Calls the blocking `receive` until a payload is complete. Raises `EOFError` if the stream ends."""
        while (payload := self._pop()) is None:
            if not (data := receive()):
                raise EOFError("the other side hung up")
            self._buffer += data
        return payload

    def _pop(self) -> bytes | None:
        if len(self._buffer) < (end := _HEADER_SIZE + int.from_bytes(self._buffer[:_HEADER_SIZE])):
            return None
        payload = bytes(self._buffer[_HEADER_SIZE:end])
        del self._buffer[:end]
        return payload
