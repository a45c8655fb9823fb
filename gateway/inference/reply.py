import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime

from billing.prices.tiers import Tier
from billing.tokens import Tokens
from gateway.backends.output import Output
from gateway.errors import ApiError
from gateway.inference.request import Settled
from gateway.rates import RateStatus


@dataclass(eq=False)
class Reply:
    """A reply as a dialect reads it. `cancel` stops its generation; what was done until then is billed.

    `withdraw` stops it as if through our fault, so that it costs nothing.

    Once it has started, `prompt_tokens` has the prompt by class, unless an upstream tells only at the end.
    """

    id: str
    model: str
    created_at: datetime
    choice_count: int
    _: KW_ONLY
    tier: Tier = "default"
    rates: Sequence[RateStatus] = ()
    cancel: Callable[[], None] = lambda: None
    withdraw: Callable[[], None] = lambda: None
    is_replayed: bool = False
    prompt_tokens: Tokens | None = field(default=None, init=False)
    caught_up: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _unread: deque[Output | Settled | ApiError] = field(default_factory=deque, init=False)
    _started: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _whole: tuple[list[Output], Settled] | None = field(default=None, init=False)
    _early_error: ApiError | None = field(default=None, init=False)
    _changed: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    def id_with(self, prefix: str) -> str:
        """For a dialect whose clients expect their own prefix."""
        return f"{prefix}_{self.id.partition('_')[2]}"

    def start(self, prompt_tokens: Tokens | None) -> None:
        self.prompt_tokens = prompt_tokens
        self._started.set()

    def put(self, event: Output | Settled | ApiError) -> None:
        if isinstance(event, ApiError):
            event.request_id, event.rates = self.id, self.rates
            event.is_early = not self._started.is_set()
            self._early_error = event if event.is_early else None
        if not isinstance(event, Output):
            self._started.set()
        self._unread.append(event)
        self.caught_up.clear()
        self._changed.set()

    async def wait_until_started(self, patience: float | None = None) -> bool:
        """Whether the model took every prompt within `patience` seconds. Raises `ApiError` if it refused."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._started.wait(), patience)
        if self._early_error:
            raise self._early_error
        return self._started.is_set()

    async def events(self, patience: float | None = None) -> AsyncIterator[Output | Settled | None]:
        """Outputs, then `Settled`, and `None` for each `patience` seconds of silence. Raises `ApiError`."""
        while True:
            if not self._unread and not await self._wait_for_more(patience):
                yield None
                continue
            event = self._unread.popleft()
            if isinstance(event, ApiError):
                raise event
            yield event
            if isinstance(event, Settled):
                return

    async def collect(self) -> tuple[list[Output], Settled]:
        """The whole reply, with one output for each choice."""
        if self._whole:
            return self._whole
        outputs = []
        async for event in self.events():
            if event:
                outputs.append(event if isinstance(event, Output) else event.last_output)
        assert isinstance(event, Settled)
        self._whole = whole_choices(outputs, self.choice_count), event
        return self._whole

    async def _wait_for_more(self, patience: float | None) -> bool:
        self.caught_up.set()
        self._changed.clear()
        alarm = asyncio.get_running_loop().call_later(patience, self._changed.set) if patience else None
        await self._changed.wait()
        if alarm:
            alarm.cancel()
        return bool(self._unread)


def whole_choices(outputs: Iterable[Output], choice_count: int) -> list[Output]:
    by_choice: list[list[Output]] = [[] for _ in range(choice_count)]
    for output in outputs:
        by_choice[output.choice].append(output)
    return [Output.joined(one) for one in by_choice]
