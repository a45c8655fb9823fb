"""Serves one engine to any number of clients, on one thread: sockets between steps.

A client is first sent a `ModelInfo`. After that it writes `Command`s, and reads a list of `Event`s a step.
One that subscribes is also sent the engine's `Occupancy`.
"""

import selectors
import socket
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec

from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame
from saltgate.engine.distributed.handshake import PeerListener
from saltgate.engine.errors import InvalidRequestError, NoRoomError, TooLateError
from saltgate.engine.messages import (
    LAST_EVENTS,
    Command,
    Encode,
    Event,
    Failed,
    Generate,
    ModelInfo,
    NoRoom,
    Occupancy,
    Refused,
    Subscribe,
)
from saltgate.engine.process.limits import QueueLimits
from saltgate.engine.process.publisher import Publisher

IDLE_SECONDS = 0.25
_REFILL_SECONDS = 0.01  # for the rest of a message
_READING_SECONDS = 0.1  # at most, between two steps

_commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)


@dataclass(eq=False)
class Client:
    connection: socket.socket
    incoming: FrameReader = field(default_factory=FrameReader)
    outgoing: bytearray = field(default_factory=bytearray)
    is_forgotten: bool = False


class Core(Protocol):
    info: ModelInfo

    def step(self) -> list[Event]: ...
    def abort(self, request_id: str) -> list[Event]: ...


class SocketServer(ABC):
    """The sockets and the loop. A subclass knows the commands of its kind of engine."""

    def __init__(self, core: Core, socket_path: Path, peer_listener: PeerListener | None = None) -> None:
        self._core = core
        self._peer_listener = peer_listener
        self._owners: dict[str, Client] = {}
        self._limits = QueueLimits()
        self._publisher = Publisher(self._occupancy, self._offer)
        self._selector = selectors.DefaultSelector()
        socket_path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(socket_path))
        self._listener.listen()
        self._selector.register(self._listener, selectors.EVENT_READ)
        if peer_listener:
            self._selector.register(peer_listener, selectors.EVENT_READ)

    def serve_forever(self, heartbeat: Callable[[], object] = lambda: None) -> None:
        while True:
            self._exchange()
            self._deliver(self._core.step())
            self._publisher.poll()
            heartbeat()

    def _exchange(self) -> None:
        """Serves the sockets. It reads on mid-frame, or a request would wait behind another owner's flood."""
        ready = self._selector.select(0 if self._publisher.is_sending else self._pause())
        deadline = time.monotonic() + _READING_SECONDS
        while ready:
            for key, events in ready:
                if key.fileobj is self._listener:
                    self._add_client(self._listener.accept()[0])
                elif isinstance(key.fileobj, PeerListener):
                    for connection in key.fileobj.accepted():
                        self._add_client(connection)
                elif events & selectors.EVENT_READ:
                    self._receive(key.data)
                else:
                    self._flush(key.data)
            is_mid_frame = any(key.data and key.data.incoming.is_mid_frame for key, _ in ready)
            has_time = time.monotonic() < deadline
            ready = self._selector.select(_REFILL_SECONDS) if is_mid_frame and has_time else []

    @abstractmethod
    def _pause(self) -> float:
        """How long to wait for the sockets before the next step."""

    @abstractmethod
    def _occupancy(self) -> Occupancy: ...

    @abstractmethod
    def _handle(self, client: Client, command: Command) -> None: ...

    def _add_client(self, connection: socket.socket) -> None:
        client = Client(connection)
        client.connection.setblocking(False)
        self._selector.register(client.connection, selectors.EVENT_READ, client)
        client.outgoing += frame(self._core.info)
        self._flush(client)
        self._receive(client)  # a peer has asked already, and need not wait for another step

    def _receive(self, client: Client) -> None:
        try:
            data = client.connection.recv(READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._forget(client)
            client.connection.close()
            return
        for payload in client.incoming.feed(data):
            if isinstance(command := _commands.decode(payload), Subscribe):
                self._publisher.subscribe(client)
            else:
                self._handle(client, command)
            if client.is_forgotten:
                return

    def _submit(self, client: Client, request: Generate | Encode, add: Callable[[], None]) -> None:
        """Calls `add` if the request's owner has room for it, and otherwise tells the client why not."""
        name = request.request_id
        self._owners[name] = client
        if not self._limits.enter(request):
            self._deliver([Failed(name, "Your share of the model's queue is full.")])
            return
        try:
            add()
        except InvalidRequestError as error:
            self._deliver([Failed(name, str(error))])
        except NoRoomError:
            self._deliver([NoRoom(name)])
        except TooLateError as error:
            self._deliver([Refused(name, error.seconds)])

    def _answer(self, client: Client, event: Event) -> None:
        self._owners[event.request_id] = client
        self._deliver([event])

    def _deliver(self, events: list[Event]) -> None:
        by_client: dict[Client, list[Event]] = defaultdict(list)
        for event in events:
            by_client[self._owners[event.request_id]].append(event)
            if isinstance(event, LAST_EVENTS):
                del self._owners[event.request_id]
                self._limits.leave(event.request_id)
        for client, own_events in by_client.items():
            client.outgoing += frame(own_events)
            self._flush(client)

    def _offer(self, client: Client, data: bytes) -> bool:
        """Sends what a client can do without, unless it is behind. Returns whether it was sent."""
        if client.outgoing:
            return False
        client.outgoing += data
        self._flush(client)
        return True

    def _flush(self, client: Client) -> None:
        try:
            del client.outgoing[: client.connection.send(client.outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            client.outgoing.clear()  # the next read finds the connection closed, and drops it
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.outgoing else 0)
        self._selector.modify(client.connection, wanted, client)

    def _forget(self, client: Client) -> None:
        self._selector.unregister(client.connection)
        self._publisher.forget(client)
        client.is_forgotten = True
        for request_id in [request_id for request_id, owner in self._owners.items() if owner is client]:
            del self._owners[request_id]
            self._limits.leave(request_id)
            self._core.abort(request_id)
