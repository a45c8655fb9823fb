"""Tells workers how busy and how full an engine is, without being asked."""

import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from saltgate.engine.distributed.framing import frame
from saltgate.engine.messages import REPEAT_SECONDS, Occupancy

_CHANGE_SECONDS = 0.5
_SENT_AT_ONCE = 32  # between two quick steps

Subscriber = TypeVar("Subscriber")


class Publisher(Generic[Subscriber]):
    """Sends each subscriber the latest `Occupancy`, which is measured and encoded once for all of them.

    `offer` sends without blocking. It refuses while the subscriber is behind, so reports never queue up.
    """

    def __init__(
        self,
        measure: Callable[[], Occupancy],
        offer: Callable[[Subscriber, bytes], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._measure = measure
        self._offer = offer
        self._clock = clock
        self._sent: dict[Subscriber, bytes] = {}
        self._due: deque[Subscriber] = deque()
        self._report = b""
        self._measure_at = self._repeat_at = 0.0
        self._polled_at = clock()

    @property
    def is_sending(self) -> bool:
        return bool(self._due)

    def subscribe(self, subscriber: Subscriber) -> None:
        report = frame(self._measure())
        self._sent[subscriber] = report if self._offer(subscriber, report) else b""

    def forget(self, subscriber: Subscriber) -> None:
        self._sent.pop(subscriber, None)

    def poll(self) -> None:
        """The step loop calls this, so an engine that hangs falls silent.

        More are sent after a slow step, or the last subscribers would hear nothing for many such steps.
        """
        now = self._clock()
        rounds, self._polled_at = (now - self._polled_at) / _CHANGE_SECONDS, now
        if not self._due and now >= self._measure_at:
            self._measure_at, self._report = now + _CHANGE_SECONDS, frame(self._measure())
            if now >= self._repeat_at:
                self._repeat_at, self._sent = now + REPEAT_SECONDS, dict.fromkeys(self._sent, b"")
            self._due.extend(one for one, sent in self._sent.items() if sent != self._report)
        for _ in range(min(len(self._due), max(_SENT_AT_ONCE, int(rounds * len(self._sent))))):
            if (subscriber := self._due.popleft()) in self._sent and self._offer(subscriber, self._report):
                self._sent[subscriber] = self._report
