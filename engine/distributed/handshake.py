"""How a connection to an engine on the network begins: each side proves that it has the pool's key.

The engine sends a greeting and a nonce, the caller a nonce and its proof, and the engine its proof.
"""

import hmac
import os
import socket
import time
from contextlib import suppress

from engine.messages import Endpoint

_GREETING = b"saltgate engine 1\n"
_SIZE = 32  # of a nonce, and of a proof
_SILENT_SECONDS = 10


def call(endpoint: Endpoint, key: bytes, deadline: float) -> socket.socket:
    """Raises `OSError`, at the latest at `deadline` on the monotonic clock."""
    connection = socket.create_connection(endpoint, seconds_until(deadline))
    try:
        if read_exactly(connection, len(_GREETING), deadline) != _GREETING:
            raise ConnectionError("that is no engine, or one that speaks another version")
        nonces = bytes(read_exactly(connection, _SIZE, deadline)) + (own := os.urandom(_SIZE))
        connection.sendall(own + _proof(key, b"caller", nonces))
        _expect(connection, _proof(key, b"engine", nonces), deadline)
    except OSError:
        connection.close()
        raise
    return _tuned(connection)


def answer(connection: socket.socket, key: bytes, deadline: float) -> socket.socket:
    """The other side of `call`."""
    connection.sendall(_GREETING + (own := os.urandom(_SIZE)))
    nonces = own + read_exactly(connection, _SIZE, deadline)
    _expect(connection, _proof(key, b"caller", nonces), deadline)
    connection.sendall(_proof(key, b"engine", nonces))
    return _tuned(connection)


def read_exactly(connection: socket.socket, size: int, deadline: float) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        connection.settimeout(seconds_until(deadline))
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the other side hung up")
        rest = rest[count:]
    return data


def seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds


def _proof(key: bytes, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(key, side + nonces, "sha256")


def _expect(connection: socket.socket, proof: bytes, deadline: float) -> None:
    if not hmac.compare_digest(read_exactly(connection, _SIZE, deadline), proof):
        raise ConnectionError("the other side has another key")


def _tuned(connection: socket.socket) -> socket.socket:
    """A machine that loses power closes nothing, so the kernel is to notice its silence."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in (("KEEPIDLE", 2), ("KEEPINTVL", 2), ("USER_TIMEOUT", _SILENT_SECONDS * 1000)):
        with suppress(AttributeError):  # not every system has them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
    return connection
