"""One address that can be made to lead elsewhere, as a provider's DNS name is after a failover."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            threading.Thread(target=_copy, args=(self.request, target), daemon=True).start()
            _copy(target, self.request)


def _copy(source, destination):
    with suppress(OSError):
        while data := source.recv(2**16):
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


@contextmanager
def forwarding_to(port):
    """Set its `target_port` to move it. Connections that are open stay as they are."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.target_port, server.port, server.daemon_threads = port, server.server_address[1], True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
