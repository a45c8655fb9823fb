"""How a connection to an engine on the network begins: each side proves that it has the pool's key.

The engine sends a greeting and a nonce, the caller a nonce and its proof, and the engine its proof.
"""

import hmac
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue

from saltgate.engine.messages import Endpoint

_GREETING = b"saltgate engine 3\n"  # rises when the messages change, since an unknown one ends an engine
_SIZE = 32  # of a nonce, and of a proof
_SILENT_SECONDS = 10
_MOST_AT_ONCE = 64
_HANDSHAKE_SECONDS = 5
_RETRY_SECONDS = 0.1


class OtherVersionError(ConnectionError):
    """What answered is no engine, or one whose messages are not ours."""


def call(endpoint: Endpoint, key: bytes, deadline: float) -> socket.socket:
    """Connects to an engine. Raises `OSError`, at the latest at `deadline` on the monotonic clock."""
    connection = socket.create_connection(endpoint, seconds_until(deadline))
    try:
        if _read_exactly(connection, len(_GREETING), deadline) != _GREETING:
            raise OtherVersionError("that is no engine, or one that speaks another version")
        nonces = bytes(_read_exactly(connection, _SIZE, deadline)) + (own := os.urandom(_SIZE))
        connection.sendall(own + _proof(key, b"caller", nonces))
        _expect(connection, _proof(key, b"engine", nonces), deadline)
    except OSError:
        connection.close()
        raise
    return _tuned(connection)


def answer(connection: socket.socket, key: bytes, deadline: float) -> socket.socket:
    """Authenticates a connection that the engine has accepted. Raises `OSError` if that fails."""
    connection.sendall(_GREETING + (own := os.urandom(_SIZE)))
    nonces = own + _read_exactly(connection, _SIZE, deadline)
    _expect(connection, _proof(key, b"caller", nonces), deadline)
    connection.sendall(_proof(key, b"engine", nonces))
    return _tuned(connection)


def _read_exactly(connection: socket.socket, size: int, deadline: float) -> bytearray:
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
    if not hmac.compare_digest(_read_exactly(connection, _SIZE, deadline), proof):
        raise ConnectionError("the other side has another key")


def _tuned(connection: socket.socket) -> socket.socket:
    """Turns on TCP's no-delay and keep-alive, since a machine that loses power closes nothing."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in (("KEEPIDLE", 2), ("KEEPINTVL", 2), ("USER_TIMEOUT", _SILENT_SECONDS * 1000)):
        with suppress(AttributeError):  # not every system has them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
    return connection


class PeerListener:
    """Accepts and authenticates connections on threads, so that no stranger holds up a step.

    For a selector, it is readable while `accepted` has any to give.
    """

    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self.key = key
        self._listener = listener
        self._slots = threading.Semaphore(_MOST_AT_ONCE)
        self._accepted: SimpleQueue[socket.socket] = SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        threading.Thread(target=self._keep_accepting, daemon=True).start()

    def fileno(self) -> int:
        return self._wake_reader.fileno()

    def accepted(self) -> Iterator[socket.socket]:
        return (self._accepted.get() for _ in self._wake_reader.recv(_MOST_AT_ONCE))

    def _keep_accepting(self) -> None:
        while self._slots.acquire():
            threading.Thread(target=self._authenticate, args=[self._accept()], daemon=True).start()

    def _accept(self) -> socket.socket:
        while True:
            try:
                return self._listener.accept()[0]
            except OSError:  # out of files, or the caller has left
                time.sleep(_RETRY_SECONDS)

    def _authenticate(self, connection: socket.socket) -> None:
        try:
            self._accepted.put(answer(connection, self.key, time.monotonic() + _HANDSHAKE_SECONDS))
            self._wake_writer.send(b"!")
        except OSError:
            connection.close()
        finally:
            self._slots.release()
