"""Serves one engine to any number of clients, on one thread: sockets between steps."""

import selectors
import socket
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from engine.core import EngineCore
from engine.distributed import loans
from engine.distributed.door import Door
from engine.errors import InvalidRequestError, TooLateError
from engine.messages import (
    LAST_EVENTS,
    Abort,
    Allow,
    Cached,
    Command,
    Event,
    Failed,
    Generate,
    Inspect,
    Lend,
    Occupancy,
    Probe,
    Purge,
    Refused,
)
from engine.process.framing import frame, take_payloads

MAX_REQUESTS = 4096

_WAITING_SECONDS = 0.002  # between steps while every request waits for blocks to be moved
_IDLE_SECONDS = 0.25

_commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    incoming: bytearray = field(default_factory=bytearray)
    outgoing: bytearray = field(default_factory=bytearray)


class EngineServer:
    def __init__(self, core: EngineCore, socket_path: Path, door: Door | None = None) -> None:
        self._core = core
        self._door = door
        self._owners: dict[str, _Client] = {}
        self._selector = selectors.DefaultSelector()
        socket_path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(socket_path))
        self._listener.listen()
        self._selector.register(self._listener, selectors.EVENT_READ)
        if door:
            self._selector.register(door, selectors.EVENT_READ)

    def serve_forever(self) -> None:
        while True:
            for key, ready in self._selector.select(self._pause()):
                if key.fileobj is self._listener:
                    self._welcome(self._listener.accept()[0])
                elif isinstance(key.fileobj, Door):
                    for connection in key.fileobj.arrivals():
                        self._welcome(connection)
                elif ready & selectors.EVENT_READ:
                    self._receive(key.data)
                else:
                    self._flush(key.data)
            self._deliver(self._core.step())

    def _pause(self) -> float:
        if not self._core.has_work:
            return _IDLE_SECONDS
        return 0 if self._core.is_computing else _WAITING_SECONDS

    def _welcome(self, connection: socket.socket) -> None:
        client = _Client(connection)
        client.connection.setblocking(False)
        self._selector.register(client.connection, selectors.EVENT_READ, client)
        client.outgoing += frame(self._core.info)
        self._flush(client)
        self._receive(client)  # a borrower has asked already, and need not wait for another step

    def _receive(self, client: _Client) -> None:
        try:
            data = client.connection.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._forget(client)
            client.connection.close()
            return
        client.incoming += data
        for payload in take_payloads(client.incoming):
            match _commands.decode(payload):
                case Generate() as request:
                    self._owners[request.request_id] = client
                    self._deliver(self._add(request))
                case Allow(request_id, allowance):
                    self._core.allow(request_id, allowance)
                case Abort(request_id):
                    self._deliver(self._core.abort(request_id))
                case Probe(request_id, prompt, salt):
                    self._owners[request_id] = client
                    self._deliver([Cached(request_id, self._core.cached_tokens(prompt, salt))])
                case Inspect(request_id):
                    self._owners[request_id] = client
                    used, has_room = self._core.used_tokens(), self._core.tiers.has_room
                    self._deliver([Occupancy(request_id, used, has_room, self._core.request_count)])
                case Purge(epochs):
                    self._core.purge(epochs)
                case Lend(names, deadline_ms):
                    self._forget(client)
                    send = partial(loans.send, client.connection, time.monotonic() + deadline_ms / 1000)
                    self._core.scheduler.caches.lend(names, send)
                    return

    def _add(self, request: Generate) -> list[Event]:
        if self._core.request_count >= MAX_REQUESTS:
            return [Failed(request.request_id, "The model's queue is full.")]
        borrow = partial(loans.borrow, request.peer, self._door.key) if request.peer and self._door else None
        try:
            self._core.add(request, borrow)
        except InvalidRequestError as error:
            return [Failed(request.request_id, str(error))]
        except TooLateError as error:
            return [Refused(request.request_id, error.seconds)]
        return []

    def _deliver(self, events: list[Event]) -> None:
        by_client: dict[_Client, list[Event]] = defaultdict(list)
        for event in events:
            by_client[self._owners[event.request_id]].append(event)
            if isinstance(event, LAST_EVENTS):
                del self._owners[event.request_id]
        for client, own_events in by_client.items():
            client.outgoing += frame(own_events)
            self._flush(client)

    def _flush(self, client: _Client) -> None:
        try:
            del client.outgoing[: client.connection.send(client.outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            client.outgoing.clear()  # the next read finds the connection closed, and drops it
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.outgoing else 0)
        self._selector.modify(client.connection, wanted, client)

    def _forget(self, client: _Client) -> None:
        self._selector.unregister(client.connection)
        for request_id in [request_id for request_id, owner in self._owners.items() if owner is client]:
            del self._owners[request_id]
            self._core.abort(request_id)
