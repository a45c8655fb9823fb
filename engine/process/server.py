"""Serves one engine to any number of clients, on one thread: sockets between steps.

A client is first sent a `ModelInfo`. After that it writes `Command`s, and reads a list of `Event`s a step.
"""

import selectors
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from saltgate.engine import messages
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.distributed import kv_transfer
from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame
from saltgate.engine.distributed.handshake import PeerListener
from saltgate.engine.errors import InvalidRequestError, TooLateError
from saltgate.engine.messages import LAST_EVENTS, Cached, Command, Event, Failed, Generate, Occupancy, Refused
from saltgate.engine.scheduler.fair_limit import FairLimit

_REQUESTS = 4096
_TOKENS = 1 << 25  # of prompts, a copy for each choice, and of bad words: about a gigabyte as Python's lists
_WAITING_SECONDS = 0.002  # between steps while every request waits for blocks to be moved
_IDLE_SECONDS = 0.25
_REFILL_SECONDS = 0.01  # for the rest of a message
_READING_SECONDS = 0.1  # at most, between two steps

_commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)


class QueueLimits:
    """Bounds the requests that an engine has, so that no owner can take all the room."""

    def __init__(self) -> None:
        self._requests, self._tokens = FairLimit(_REQUESTS), FairLimit(_TOKENS)
        self._entered: dict[str, tuple[str, int]] = {}

    def enter(self, request: Generate) -> bool:
        """Counts a request against its owner's share. Returns whether there was room."""
        owner = request.scheduling.owner
        tokens = len(request.prompt) * request.sampling.n + 2 * sum(map(len, request.bad_words))
        tokens = min(tokens, _TOKENS // 2)  # or it might never fit
        if has_room := self._requests.has_room(owner, 1) and self._tokens.has_room(owner, tokens):
            self._entered[request.request_id] = owner, tokens
            self._requests.take(owner, 1)
            self._tokens.take(owner, tokens)
        return has_room

    def leave(self, request_id: str) -> None:
        """Gives back a request's room, if it had any."""
        if request_id in self._entered:
            owner, tokens = self._entered.pop(request_id)
            self._requests.give_back(owner, 1)
            self._tokens.give_back(owner, tokens)


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    incoming: FrameReader = field(default_factory=FrameReader)
    outgoing: bytearray = field(default_factory=bytearray)


class EngineServer:
    def __init__(
        self, core: EngineCore, socket_path: Path, peer_listener: PeerListener | None = None
    ) -> None:
        self._core = core
        self._peer_listener = peer_listener
        self._owners: dict[str, _Client] = {}
        self._limits = QueueLimits()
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
            heartbeat()

    def _exchange(self) -> None:
        """Serves the sockets. It reads on mid-frame, or a request would wait behind another owner's flood."""
        ready = self._selector.select(self._pause())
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

    def _pause(self) -> float:
        if not self._core.has_work:
            return _IDLE_SECONDS
        return 0 if self._core.is_computing else _WAITING_SECONDS

    def _add_client(self, connection: socket.socket) -> None:
        client = _Client(connection)
        client.connection.setblocking(False)
        self._selector.register(client.connection, selectors.EVENT_READ, client)
        client.outgoing += frame(self._core.info)
        self._flush(client)
        self._receive(client)  # a peer has asked already, and need not wait for another step

    def _receive(self, client: _Client) -> None:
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
            match _commands.decode(payload):
                case messages.Generate() as request:
                    self._owners[request.request_id] = client
                    self._deliver(self._add(request))
                case messages.Allow(request_id, allowance):
                    self._core.allow(request_id, allowance)
                case messages.Abort(request_id):
                    self._deliver(self._core.abort(request_id))
                case messages.Probe(request_id, prompt, salt):
                    self._owners[request_id] = client
                    self._deliver([Cached(request_id, self._core.cached_tokens(prompt, salt))])
                case messages.Inspect(request_id):
                    self._owners[request_id] = client
                    used, has_room = self._core.used_tokens(), self._core.tiers.has_room
                    self._deliver([Occupancy(request_id, used, has_room, self._core.request_count)])
                case messages.PurgeOwners(epochs):
                    self._core.purge(epochs)
                case messages.FetchPages(names, deadline_ms):
                    self._forget(client)
                    send = partial(kv_transfer.send, client.connection, time.monotonic() + deadline_ms / 1000)
                    self._core.scheduler.caches.send_to_peer(names, send)
                    return

    def _add(self, request: Generate) -> list[Event]:
        if not self._limits.enter(request):
            return [Failed(request.request_id, "Your share of the model's queue is full.")]
        fetch_remote = None
        if request.peer and self._peer_listener:
            fetch_remote = partial(kv_transfer.fetch, request.peer, self._peer_listener.key)
        try:
            self._core.add(request, fetch_remote)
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
                self._limits.leave(event.request_id)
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
            self._limits.leave(request_id)
            self._core.abort(request_id)
