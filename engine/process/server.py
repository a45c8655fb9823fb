"""The commands that each kind of engine takes at its socket."""

import time
from functools import partial

from saltgate.engine import messages
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.distributed import kv_transfer
from saltgate.engine.messages import Cached, Command, Failed, Generate, Occupancy
from saltgate.engine.pooling.core import PoolingCore
from saltgate.engine.process.sockets import IDLE_SECONDS, Client, SocketServer

_WAITING_SECONDS = 0.002  # between steps while every request waits for blocks to be moved


class EngineServer(SocketServer):
    """Serves a model that generates."""

    _core: EngineCore

    def _occupancy(self) -> Occupancy:
        return self._core.occupancy()

    def _pause(self) -> float:
        if not self._core.has_work:
            return IDLE_SECONDS
        return 0 if self._core.is_computing else _WAITING_SECONDS

    def _handle(self, client: Client, command: Command) -> None:
        match command:
            case messages.Generate():
                self._submit(client, command, partial(self._add, command))
            case messages.Encode(request_id):
                self._answer(client, Failed(request_id, "This model is for generation."))
            case messages.Pixels():
                self._core.receive(command)
            case messages.Allow(request_id, allowance):
                self._core.allow(request_id, allowance)
            case messages.Abort(request_id):
                self._deliver(self._core.abort(request_id))
            case messages.Probe(request_id, prompt, salt, tiles):
                self._core.renew(command)
                self._answer(client, Cached(request_id, self._core.cached_tokens(list(prompt), salt, tiles)))
            case messages.PurgeOwners(epochs):
                self._core.purge(epochs)
            case messages.FetchPages(names, deadline_ms):
                self._forget(client)
                send = partial(kv_transfer.send, client.connection, time.monotonic() + deadline_ms / 1000)
                self._core.scheduler.caches.send_to_peer(names, send)

    def _add(self, request: Generate) -> None:
        fetch_remote = None
        if request.peer and self._peer_listener:
            fetch_remote = partial(kv_transfer.fetch, request.peer, self._peer_listener.key)
        self._core.add(request, fetch_remote)


class PoolingServer(SocketServer):
    """Serves an embedding or reranking model. It has no cache, so there is nothing to purge or to fetch."""

    _core: PoolingCore

    def _occupancy(self) -> Occupancy:
        return Occupancy(requests=self._core.request_count, load=self._core.load)

    def _pause(self) -> float:
        return 0 if self._core.request_count else IDLE_SECONDS

    def _handle(self, client: Client, command: Command) -> None:
        match command:
            case messages.Encode():
                self._submit(client, command, partial(self._core.add, command))
            case messages.Generate(request_id):
                self._answer(client, Failed(request_id, f"This model is for {self._core.info.kind}."))
            case messages.Abort(request_id):
                self._deliver(self._core.abort(request_id))
            case messages.Probe(request_id):
                self._answer(client, Cached(request_id, 0))
