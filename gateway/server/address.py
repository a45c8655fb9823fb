"""The address that the server listens on."""

import http.client
import socket
import ssl
from dataclasses import dataclass
from typing import Self

from saltgate.gateway.server.tls import Tls

_LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    ip: str
    port: int
    tls: Tls | None = None

    @classmethod
    def find_free(cls, host: str, port: int, tls: Tls | None = None) -> Self:
        """Resolve `host`, and raise `OSError` if the port is taken. Port 0 is any free one.

        Granian shares its port among processes, so it would quietly split the traffic with another server.
        """
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
            ip, port = probe.getsockname()[:2]
            return cls(ip, port, tls)

    @property
    def url(self) -> str:
        host = self._reachable_ip
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def readiness(self) -> int | None:
        """The status of `/health/ready`, if there is an answer."""
        ip = self._reachable_ip
        connection = http.client.HTTPConnection(ip, self.port, timeout=5)
        if self.tls:
            # We ask ourselves, by an address that the certificate need not name, and send no secret.
            trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(ip, self.port, timeout=5, context=trusting)
        try:
            connection.request("GET", "/health/ready")
            return connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    @property
    def _reachable_ip(self) -> str:
        return _LOOPBACK_FOR_ANY.get(self.ip, self.ip)
