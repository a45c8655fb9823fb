"""A connection between two stages, whose messages move while the stages compute."""

import selectors
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec import Struct

from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame, frame_bytes

_SENT_AT_ONCE = 128 * 1024  # bytes, which a socket's buffer takes sooner than a thread wakes
_WAITING_SECONDS = 0.25
_PULSE_SECONDS = 1


class Link:
    """A thread reads all that comes, so two stages can never wait for each other to read.

    It calls `on_end` once the connection has ended, or has brought nothing for `silent_seconds`.
    """

    def __init__(
        self, connection: socket.socket, on_end: Callable[[], object], silent_seconds: float | None = None
    ) -> None:
        connection.settimeout(None)
        self._connection = connection
        self._received: SimpleQueue[bytes | None] = SimpleQueue()
        self._sender, self._writing = ThreadPoolExecutor(1, "link-sender"), threading.Lock()
        self._sending: Future[None] | None = None
        self._has_ended = threading.Event()
        threading.Thread(target=self._read, args=[on_end, silent_seconds], daemon=True).start()

    def send(self, message: Struct) -> None:
        """For one thread at a time. It raises nothing, since `receive` reports a link that has ended."""
        data = frame(message)
        if len(data) > _SENT_AT_ONCE or (self._sending and not self._sending.done()):
            self._sending = self._sender.submit(self._write, data)
        else:
            self._write(data)

    def receive(self, kind: Any, while_waiting: Callable[[], object] = lambda: None) -> Any:
        """Waits for the next message. Raises `EOFError` once the link has ended."""
        while True:
            while_waiting()
            with suppress(Empty):
                if (payload := self._received.get(timeout=_WAITING_SECONDS)) is not None:
                    return msgspec.msgpack.decode(payload, type=kind)
                self._received.put(None)
                raise EOFError("the link has ended")

    def keep_pulsing(self) -> None:
        """Sends empty frames until the link ends, so that the other side can tell that this one runs."""
        while not self._has_ended.wait(_PULSE_SECONDS):
            self._write(frame_bytes(b""))

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self, data: bytes) -> None:
        with self._writing:
            try:
                self._connection.sendall(data)
            except OSError:
                self.close()

    def _read(self, on_end: Callable[[], object], silent_seconds: float | None) -> None:
        frames = FrameReader()
        with suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            while selector.select(silent_seconds) and (data := self._connection.recv(READ_SIZE)):
                for payload in filter(None, frames.feed(data)):
                    self._received.put(payload)
        on_end()
        self.close()
        self._has_ended.set()
        self._received.put(None)
        with self._writing:
            self._connection.close()
