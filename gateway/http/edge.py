"""The outermost middleware. It also sees requests that match no route, and the answers to errors."""

from collections.abc import Sequence
from dataclasses import dataclass

from litestar.types import ASGIApp, Receive, Scope, Send

from saltgate.gateway.fairness.requester import Requester
from saltgate.gateway.http.capacity import Capacity, Slot
from saltgate.gateway.http.clients import Network, client_of, network_of
from saltgate.gateway.http.connections import Connections


@dataclass
class Edge:
    """Runs each request under a `Requester` and in a `Slot`, through which it receives and sends.

    A request belongs to its client's network until a key or a session says whose it is.
    """

    app: ASGIApp
    connections: Connections
    capacity: Capacity
    proxies: Sequence[Network]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, port = scope["client"] or ("", 0)
        connection = self.connections.of((client, int(port)))
        if self.proxies:
            client = client_of(scope, client, self.proxies)
            scope["client"] = client, 0
        queues = self.capacity.queues
        requester = Requester(queues, network_of(client), queues.for_reports)
        with Slot(self.capacity, connection, requester, scope, receive, send) as slot:
            await requester.run(self.app(scope, slot.receive, slot.send))
