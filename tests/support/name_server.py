"""A name server on loopback. Run as a module, this is `saltgate` on that server and on a shifted clock."""

import os
import threading
from contextlib import contextmanager
from socketserver import BaseRequestHandler, UDPServer

import dns.asyncresolver
import dns.message
import dns.rrset

import benchmarks.shifted_clock  # noqa: F401  (it moves the clock as it is imported)

PORT_VARIABLE = "NAME_SERVER_PORT"


class _Handler(BaseRequestHandler):
    def handle(self):
        data, socket = self.request
        answer = dns.message.make_response(dns.message.from_wire(data))
        name = answer.question[0].name
        if text := self.server.records.get(name.to_text(omit_final_dot=True)):
            answer.answer.append(dns.rrset.from_text(name, 0, "IN", "TXT", f'"{text}"'))
        socket.sendto(answer.to_wire(), self.client_address)


@contextmanager
def running_name_server():
    """Its `records` are TXT records, by name."""
    with UDPServer(("127.0.0.1", 0), _Handler) as server:
        server.records, server.port = {}, server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if PORT_VARIABLE in os.environ:  # also in each worker, which imports this again
    resolver = dns.asyncresolver.default_resolver = dns.asyncresolver.Resolver(configure=False)
    resolver.nameservers, resolver.port = ["127.0.0.1"], int(os.environ[PORT_VARIABLE])

if __name__ == "__main__":
    from saltgate.gateway.entry import main

    main()
