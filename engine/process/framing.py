"""Messages on the engine's socket: a four-byte length, then MessagePack.

The engine opens with a `ModelInfo`. After that it reads `Command`s, and writes a list of `Event`s a step.
"""

from collections.abc import Iterator

import msgspec

HEADER_SIZE = 4

_encoder = msgspec.msgpack.Encoder()


def frame(message: object) -> bytes:
    payload = _encoder.encode(message)
    return len(payload).to_bytes(HEADER_SIZE) + payload


def take_payloads(buffer: bytearray) -> Iterator[bytes]:
    """Remove each whole frame from the front of `buffer`."""
    while len(buffer) >= (end := HEADER_SIZE + int.from_bytes(buffer[:HEADER_SIZE])):
        payload = bytes(buffer[HEADER_SIZE:end])
        del buffer[:end]
        yield payload
