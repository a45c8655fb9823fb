import asyncio
from typing import Protocol

_SECONDS = 0.02


class _Sender(Protocol):
    def send_queued(self) -> None:
        """Must `discard` the sender."""


class Linger:
    """One timer for the queues of all shards, so that the batches for one server share a write."""

    def __init__(self) -> None:
        self._senders: set[_Sender] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, sender: _Sender) -> None:
        self._senders.add(sender)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SECONDS, self._send_all)

    def discard(self, sender: _Sender) -> None:
        self._senders.discard(sender)
        if self._timer and not self._senders:
            self._timer.cancel()
            self._timer = None

    def _send_all(self) -> None:
        for sender in list(self._senders):
            sender.send_queued()
