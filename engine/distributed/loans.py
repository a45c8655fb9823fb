"""Pages on their way from one engine to another, over a connection that serves this one loan.

The borrower sends `Lend`. The lender sends a frame of raw bytes for each page, up to the first that it lacks.
"""

import socket
import time
from collections.abc import Generator, Iterator
from contextlib import suppress

import structlog

from engine.distributed.handshake import call, read_exactly, seconds_until
from engine.messages import Lend, Peer
from engine.process.framing import HEADER_SIZE, frame

_log = structlog.get_logger()


def borrow(peer: Peer, key: bytes, names: list[bytes]) -> Generator[bytes]:
    """The deadline counts from now, though nothing is sent before the first page is asked for."""
    return _receive(peer, key, names, time.monotonic() + peer.deadline_ms / 1000)


def send(connection: socket.socket, deadline: float, pages: Iterator[bytes]) -> None:
    with connection, suppress(OSError):  # the borrower reports it
        for page in pages:
            connection.settimeout(seconds_until(deadline))
            connection.sendall(len(page).to_bytes(HEADER_SIZE) + page)


def _receive(peer: Peer, key: bytes, names: list[bytes], deadline: float) -> Generator[bytes]:
    try:
        with call(peer.endpoint, key, deadline) as connection:
            connection.sendall(frame(Lend(names, int(seconds_until(deadline) * 1000))))
            _read_frame(connection, deadline)  # the `ModelInfo` that every caller gets
            for _ in names:
                yield _read_frame(connection, deadline)
    except OSError as error:
        _log.warning("a transfer failed; its tokens are computed", peer=str(peer.endpoint), cause=str(error))


def _read_frame(connection: socket.socket, deadline: float) -> bytes:
    size = int.from_bytes(read_exactly(connection, HEADER_SIZE, deadline))
    return bytes(read_exactly(connection, size, deadline))
