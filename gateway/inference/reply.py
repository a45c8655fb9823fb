"""What passes from the request path to a dialect: outputs as they come, and last the settled record."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import NamedTuple

from saltgate.billing.metering.schemas import TenantRecord, UsageRecord
from saltgate.billing.prices.tiers import Tier
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.ignored import Ignored
from saltgate.engine.messages import Allowance
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.output import Output
from saltgate.gateway.errors import ApiError
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.rates import RateStatus


class Settled(NamedTuple):
    """The last event of a reply. Its record is durable.

    The output that ended the reply is held back until now, so that no client sees an end that is not billed.
    """

    last_output: Output
    record: TenantRecord
    ignored: Sequence[Ignored] = ()


@dataclass(eq=False)
class Reply:
    """A queue of a request's events, which the pipeline fills and a dialect reads.

    Once it has started, `prompt_tokens` has the prompt by class, unless an upstream tells only at the end.
    If `outputs` is a list, every output is also kept there. `caught_up` is set while the reader waits.
    """

    id: str
    model: str
    created_at: datetime
    choice_count: int
    _: KW_ONLY
    tier: Tier = "default"
    rates: Sequence[RateStatus] = ()
    control: JobControl = field(default_factory=lambda: JobControl(Allowance(0, final=True)))
    outputs: list[Output] | None = None
    is_replayed: bool = False
    omissions: Omissions = field(default_factory=Omissions)

    def __post_init__(self) -> None:
        self.prompt_tokens: Tokens | None = None
        self.finish_reasons: list[str] = []
        self.context: int | None = None  # the model's, in tokens
        self.is_cancelled = self.is_withdrawn = False
        self._collected: list[Output] | None = None  # by a reader that shows nothing before the end
        self.caught_up = asyncio.Event()
        self._unread: deque[Output | Settled | ApiError | None] = deque()
        self._last_output: Output | None = None
        self._whole: tuple[list[Output], Settled] | None = None
        self._has_given_output = False  # a stream that has waited long reads on before the start
        self._early_error: ApiError | None = None
        self._started = asyncio.Event()
        self._changed = asyncio.Event()

    @property
    def is_complete(self) -> bool:
        """Whether every choice has come to its end."""
        return self._last_output is not None

    @property
    def has_started(self) -> bool:
        return self._started.is_set()

    @property
    def can_restart(self) -> bool:
        """Whether its client is still there, and has seen nothing of it."""
        is_unseen = self._collected is not None or not (self.has_started or self._has_given_output)
        return is_unseen and not self.is_cancelled

    def id_with(self, prefix: str) -> str:
        """Its id, for a dialect whose clients expect their own prefix."""
        return f"{prefix}_{self.id.partition('_')[2]}"

    # The pipeline's side

    def start(self, prompt_tokens: Tokens | None) -> None:
        self.prompt_tokens = prompt_tokens
        self._started.set()

    def restart(self, model: str, control: JobControl, rates: Sequence[RateStatus]) -> None:
        """Drops all that it has, so that another member can fill it."""
        self.model, self.control, self.rates = model, control, rates
        self.prompt_tokens = self._last_output = None
        self._unread = deque(tick for tick in self._unread if tick is None)
        for kept in (self.finish_reasons, self.outputs, self._collected):
            if kept:
                kept.clear()
        self._started.clear()
        if self.is_cancelled:
            control.abort()

    def put(self, output: Output) -> None:
        if self.outputs is not None:
            self.outputs.append(output)
        if output.finish_reason:
            self.finish_reasons.append(output.finish_reason)
        if len(self.finish_reasons) < self.choice_count:
            self._add(output)
        else:
            self._last_output = output

    def end(self, ending: UsageRecord | ApiError) -> None:
        if isinstance(ending, ApiError):
            ending.request_id, ending.rates = self.id, self.rates
            ending.is_early = not self.has_started
            self._early_error = ending if ending.is_early else None
            self._add(ending)
        else:
            assert self._last_output
            self._add(Settled(self._last_output, ending.for_tenant(), self.omissions.ignored))
        self._started.set()

    def _add(self, event: Output | Settled | ApiError | None) -> None:
        self._unread.append(event)
        self.caught_up.clear()
        self._changed.set()

    # The reader's side

    def cancel(self) -> None:
        """Stops the generation. What was done until then is billed."""
        self.is_cancelled = True
        self.control.abort()

    def withdraw(self) -> None:
        """Stops the generation as if through our fault, so that it costs nothing."""
        self.is_withdrawn = True
        self.cancel()

    async def wait_until_started(self, patience: float | None = None) -> bool:
        """Whether the model took every prompt within `patience` seconds. Raises `ApiError` if it refused."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._started.wait(), patience)
        if self._early_error:
            raise self._early_error
        return self._started.is_set()

    async def events(self, tick_seconds: float | None = None) -> AsyncIterator[Output | Settled | None]:
        """Yields outputs, then `Settled`. Raises `ApiError` if the request fails.

        After each `tick_seconds` it yields `None`, even between outputs, since a dialect may show none of
        those.
        """
        tick = self._tick_after(tick_seconds)
        try:
            while True:
                while not self._unread:
                    self.caught_up.set()
                    self._changed.clear()
                    await self._changed.wait()
                if isinstance(event := self._unread.popleft(), ApiError):
                    raise event
                self._has_given_output |= event is not None
                yield event
                if isinstance(event, Settled):
                    return
                if event is None:
                    tick = self._tick_after(tick_seconds)
        finally:
            if tick:
                tick.cancel()

    async def collect(self) -> tuple[list[Output], Settled]:
        """The whole reply, with one output for each choice."""
        if self._whole:
            return self._whole
        outputs = self._collected = list[Output]()
        async for event in self.events():
            if event:
                outputs.append(event if isinstance(event, Output) else event.last_output)
        assert isinstance(event, Settled)
        self._whole = whole_choices(outputs, self.choice_count), event
        return self._whole

    def _tick_after(self, seconds: float | None) -> asyncio.TimerHandle | None:
        return asyncio.get_running_loop().call_later(seconds, self._add, None) if seconds else None


def whole_choices(outputs: Iterable[Output], choice_count: int) -> list[Output]:
    by_choice: list[list[Output]] = [[] for _ in range(choice_count)]
    for output in outputs:
        by_choice[output.choice].append(output)
    return [Output.joined(one) for one in by_choice]
