import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime

from engine.messages import Delta
from gateway.errors import ApiError
from gateway.inference.request import Settled


@dataclass(eq=False)
class Reply:
    """A reply as a dialect reads it. `cancel` stops its generation; what was done until then is billed."""

    id: str
    model: str
    created_at: datetime
    choice_count: int
    headers: dict[str, str]
    cancel: Callable[[], None] = lambda: None
    caught_up: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _unread: deque[Delta | Settled | ApiError] = field(default_factory=deque, init=False)
    _started: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _early_error: ApiError | None = field(default=None, init=False)
    _changed: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    def start(self) -> None:
        self._started.set()

    def put(self, event: Delta | Settled | ApiError) -> None:
        if isinstance(event, ApiError):
            event.headers |= self.headers
            self._early_error = None if self._started.is_set() else event
        if not isinstance(event, Delta):
            self.start()
        self._unread.append(event)
        self.caught_up.clear()
        self._changed.set()

    async def wait_until_started(self) -> None:
        """Return once the model has taken every prompt, or raise `ApiError` if it did not."""
        await self._started.wait()
        if self._early_error:
            raise self._early_error

    async def events(self) -> AsyncIterator[Delta | Settled]:
        """Deltas, then `Settled`. Raises `ApiError` if the reply does not get that far."""
        while True:
            while not self._unread:
                self.caught_up.set()
                self._changed.clear()
                await self._changed.wait()
            event = self._unread.popleft()
            if isinstance(event, ApiError):
                raise event
            yield event
            if isinstance(event, Settled):
                return

    async def collect(self) -> tuple[list[Delta], Settled]:
        """The whole reply, with one delta for each choice."""
        deltas = []
        async for event in self.events():
            deltas.append(event if isinstance(event, Delta) else event.last_delta)
        assert isinstance(event, Settled)
        return whole_choices(deltas, self.choice_count), event


def whole_choices(deltas: Iterable[Delta], choice_count: int) -> list[Delta]:
    parts: list[list[Delta]] = [[] for _ in range(choice_count)]
    for delta in deltas:
        parts[delta.choice].append(delta)
    return [Delta.joined(one) for one in parts]
