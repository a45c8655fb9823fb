"""Deadlines and shares for a worker's connections.

Granian waits for ever on one that sends nothing or reads nothing, and lets no application close one. But
they are this process's sockets, so they are found in /proc and shut down, which Granian sees as a hang-up.
"""

import asyncio
import heapq
import os
import resource
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from saltgate.gateway.http.clients import network_of

Peer = tuple[str, int]

_SWEEP_SECONDS = 0.5
_FILES_AT_ONCE = 256
_READER_PATIENCE = 10  # times a sender's, since a client may pause a stream while it works on it
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@dataclass(eq=False)
class Connection:
    """A client's socket. `requests` are those within their owner's share; HTTP/2 may have several at once."""

    owner: str
    idle_since: float = field(default_factory=time.monotonic)
    has_asked: bool = False
    requests: set[object] = field(default_factory=set)
    sending_since: dict[object, float] = field(default_factory=dict)  # by request, while it waits to send


class Connections:
    """Closes a worker's connections that are late, and idle ones before it reaches the `most` it accepts."""

    def __init__(self, port: int, most: int, timeout_seconds: float) -> None:
        self._port = port
        self._most = most
        self._timeout_seconds = timeout_seconds
        self._known: dict[Peer, Connection] = {}
        self._peers: dict[str, Peer | None] = {}  # by each open file's name

    def of(self, peer: Peer) -> Connection:
        return self._known.get(peer) or self._known.setdefault(peer, Connection(network_of(peer[0])))

    async def keep_sweeping(self) -> None:
        while True:
            await self._sweep()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self) -> None:
        began, files = time.monotonic(), await self._accepted()
        self._known = {
            peer: one
            for peer, one in self._known.items()
            if peer in files or one.requests or one.idle_since > began
        }
        now, open_ = time.monotonic(), {peer: self.of(peer) for peer in files}
        late = {peer for peer, one in open_.items() if self._is_late(one, now)}
        idle = [peer for peer, one in open_.items() if not one.requests and peer not in late]
        # The rest is room for newcomers until the next sweep, and for the worker's other files.
        room = min(self._most, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) * 3 // 4
        for peer in (*late, *self._over_their_share(idle, len(open_) - len(late) - room)):
            # A new one is spared once, as its first request may be waiting for the event loop.
            if open_[peer].has_asked or open_[peer].idle_since < began:
                _shut_down(files[peer], peer)

    def _is_late(self, connection: Connection, now: float) -> bool:
        if connection.sending_since:
            waited = now - min(connection.sending_since.values())
        else:
            waited = 0 if connection.requests else now - connection.idle_since
        # After a request, the end of its answer may still be on its way to a slow reader.
        return waited > self._timeout_seconds * (_READER_PATIENCE if connection.has_asked else 1)

    def _over_their_share(self, idle: list[Peer], count: int) -> Iterable[Peer]:
        """The `count` idle connections to close: the oldest of the owners who have most."""
        if count <= 0:
            return ()
        owned: dict[str, int] = defaultdict(int)
        ranks = {}
        for peer in sorted(idle, key=lambda peer: self._known[peer].idle_since, reverse=True):
            owned[owner := self._known[peer].owner] += 1
            ranks[peer] = owned[owner]
        return heapq.nlargest(count, idle, key=ranks.__getitem__)

    async def _accepted(self) -> dict[Peer, int]:
        """The file descriptor of each open connection to our port."""
        files, peers = {}, {}
        for index, number in enumerate(os.listdir("/proc/self/fd"), 1):  # noqa: PTH208  (pathlib is slower)
            if index % _FILES_AT_ONCE == 0:
                await asyncio.sleep(0)
            try:
                name = os.readlink(f"/proc/self/fd/{number}")  # noqa: PTH115
                peers[name] = peer = self._peers[name] if name in self._peers else self._peer_at(int(number))
            except OSError:  # it has been closed since
                continue
            if peer:
                files[peer] = int(number)
        self._peers = peers
        return files

    def _peer_at(self, descriptor: int) -> Peer | None:
        """The client at the other end, or `None` if this file is no connection to our port."""
        try:
            found = socket.socket(fileno=descriptor)
        except OSError:
            return None
        try:
            is_ours = (
                found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1] == self._port
            )
            return found.getpeername()[:2] if is_ours else None
        finally:
            found.detach()


def _shut_down(descriptor: int, peer: Peer) -> None:
    # On a copy, since Granian's thread may close the descriptor and give its number to another connection.
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        if copy.getpeername()[:2] == peer:
            copy.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)  # frees what is unsent
            copy.shutdown(socket.SHUT_RDWR)
