"""KV transfer: one engine fetches cached pages from another, over a connection that serves only that.

The receiver sends `FetchPages`. The sender answers with a frame for each page, up to the first that it lacks.
"""

import logging
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import suppress

from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame, frame_bytes
from saltgate.engine.distributed.handshake import call, seconds_until
from saltgate.engine.messages import FetchPages, Peer

_log = logging.getLogger(__name__)


def fetch(peer: Peer, key: bytes, names: list[bytes]) -> Generator[bytes]:
    """Yields the named pages from `peer`. Its deadline counts from this call, not from the first read."""
    return _receive(peer, key, names, time.monotonic() + peer.deadline_ms / 1000)


def send(connection: socket.socket, deadline: float, pages: Iterator[bytes]) -> None:
    with connection, suppress(OSError):  # the receiver reports it
        for page in pages:
            connection.settimeout(seconds_until(deadline))
            connection.sendall(frame_bytes(page))


def _receive(peer: Peer, key: bytes, names: list[bytes], deadline: float) -> Generator[bytes]:
    def receive() -> bytes:
        connection.settimeout(seconds_until(deadline))
        return connection.recv(READ_SIZE)

    frames = FrameReader()
    try:
        with call(peer.endpoint, key, deadline) as connection:
            connection.sendall(frame(FetchPages(names, int(seconds_until(deadline) * 1000))))
            frames.read(receive)  # the `ModelInfo` that every caller gets
            for _ in names:
                yield frames.read(receive)
    except (OSError, EOFError) as error:
        _log.warning("a transfer failed; its tokens are computed (%s: %s)", peer.endpoint, error)
