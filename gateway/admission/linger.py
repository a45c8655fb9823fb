import asyncio
from typing import Protocol

_SECONDS = 0.02


class _Sender(Protocol):
    def send_queued(self) -> None:
        """Must `discard` the sender."""


class Linger:
    """One timer for the queues of all shards, so that the batches for one server share a write.

    A script costs Redis more than a write does. So a young queue stays, for an admission to take it along.
    """

    def __init__(self) -> None:
        self._due: dict[_Sender, float] = {}  # the earliest first
        self._is_timer_set = False

    def add(self, sender: _Sender) -> None:
        self._due.setdefault(sender, asyncio.get_running_loop().time() + _SECONDS)
        self._set_timer()

    def discard(self, sender: _Sender) -> None:
        self._due.pop(sender, None)

    def _set_timer(self) -> None:
        if self._due and not self._is_timer_set:
            self._is_timer_set = True
            asyncio.get_running_loop().call_at(next(iter(self._due.values())), self._send_the_due)

    def _send_the_due(self) -> None:
        self._is_timer_set = False
        soon = asyncio.get_running_loop().time() + _SECONDS / 4
        for sender in [one for one, due in self._due.items() if due <= soon]:
            sender.send_queued()
        self._set_timer()
