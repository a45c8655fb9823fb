import socket
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue

from engine.distributed import handshake

_MOST_AT_ONCE = 64
_HANDSHAKE_SECONDS = 5
_RETRY_SECONDS = 0.1


class Door:
    """Lets callers in from the network, on threads, so that no stranger holds up a step.

    It is readable, for a selector, while there are `arrivals`.
    """

    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self.key = key
        self._listener = listener
        self._places = threading.Semaphore(_MOST_AT_ONCE)
        self._arrivals: SimpleQueue[socket.socket] = SimpleQueue()
        self._bell, self._button = socket.socketpair()
        threading.Thread(target=self._keep_accepting, daemon=True).start()

    def fileno(self) -> int:
        return self._bell.fileno()

    def arrivals(self) -> Iterator[socket.socket]:
        return (self._arrivals.get() for _ in self._bell.recv(_MOST_AT_ONCE))

    def _keep_accepting(self) -> None:
        while self._places.acquire():
            threading.Thread(target=self._let_in, args=[self._accept()], daemon=True).start()

    def _accept(self) -> socket.socket:
        while True:
            try:
                return self._listener.accept()[0]
            except OSError:  # out of files, or the caller has left
                time.sleep(_RETRY_SECONDS)

    def _let_in(self, connection: socket.socket) -> None:
        try:
            self._arrivals.put(handshake.answer(connection, self.key, time.monotonic() + _HANDSHAKE_SECONDS))
            self._button.send(b"!")
        except OSError:
            connection.close()
        finally:
            self._places.release()
