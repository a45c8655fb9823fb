"""What passes from the request path to a dialect: outputs as they come, and last the settled record."""

import asyncio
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


Batch = list[Output | Settled | None]
"""Events that were ready together. `None` is a tick."""

_MOST_IN_A_BATCH = 128  # outputs, so that a reader that is far behind is not encoded for all at once


@dataclass(eq=False)
class Reply:
    """A queue of a request's events, which the pipeline fills and one reader takes them from.

    Once it has started, `prompt_tokens` has the prompt by class, unless an upstream tells only at the end.
    If `outputs` is a list, every output is also kept there.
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
        self.has_started = False
        self._is_collected = False  # by a reader that shows nothing before the end
        self._unread: list[Output] = []
        self._ending: Settled | ApiError | None = None
        self._is_tick_due = False
        self._last_output: Output | None = None
        self._whole: tuple[list[Output], Settled] | None = None
        self._has_given_output = False  # a stream that has waited long reads on before the start
        self._early_error: ApiError | None = None
        self._reader: asyncio.Future[None] | None = None  # while it waits
        self._catching_up: asyncio.Future[None] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether every choice has come to its end."""
        return self._last_output is not None

    @property
    def can_restart(self) -> bool:
        """Whether its client is still there, and has seen nothing of it."""
        is_unseen = self._is_collected or not (self.has_started or self._has_given_output)
        return is_unseen and not self.is_cancelled

    def id_with(self, prefix: str) -> str:
        """Its id, for a dialect whose clients expect their own prefix."""
        return f"{prefix}_{self.id.partition('_')[2]}"

    # The pipeline's side

    def start(self, prompt_tokens: Tokens | None) -> None:
        self.prompt_tokens, self.has_started = prompt_tokens, True
        if not self._is_collected:
            self._wake_reader()

    def restart(self, model: str, control: JobControl, rates: Sequence[RateStatus]) -> None:
        """Drops all that it has, so that another member can fill it."""
        self.model, self.control, self.rates = model, control, rates
        self.prompt_tokens = self._last_output = None
        for kept in (self.finish_reasons, self.outputs, self._unread):
            if kept:
                kept.clear()
        self.has_started = False
        if self.is_cancelled:
            control.abort()

    def put(self, output: Output) -> None:
        if self.outputs is not None:
            self.outputs.append(output)
        if output.finish_reason:
            self.finish_reasons.append(output.finish_reason)
        if len(self.finish_reasons) >= self.choice_count:
            self._last_output = output
            return
        self._unread.append(output)
        if not self._is_collected:
            self._wake_reader()

    def end(self, ending: UsageRecord | ApiError) -> None:
        if isinstance(ending, ApiError):
            ending.request_id, ending.rates = self.id, self.rates
            ending.is_early = not self.has_started
            self._early_error = ending if ending.is_early else None
            self._ending = ending
        else:
            assert self._last_output
            self._ending = Settled(self._last_output, ending.for_tenant(), self.omissions.ignored)
        self.has_started = True
        self._wake_reader()

    async def wait_until_caught_up(self) -> None:
        """Returns once the reader has dealt with every output, and waits for more."""
        if not (self._is_collected or (self._reader and not self._unread)):
            self._catching_up = asyncio.get_running_loop().create_future()
            await self._catching_up

    def _wake_reader(self) -> None:
        if reader := self._reader:
            self._reader = None
            if not reader.done():
                reader.set_result(None)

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
        if not self.has_started:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    while not self.has_started:
                        self._reader = asyncio.get_running_loop().create_future()
                        await self._reader
        if self._early_error:
            raise self._early_error
        return self.has_started

    async def batches(self, tick_seconds: float) -> AsyncIterator[Batch]:
        """Yields outputs, then `Settled`. Raises `ApiError` if the request fails.

        The first batch comes at once, even if it is empty, so that a stream's opening need not wait for it.
        A tick comes after each `tick_seconds`, even between outputs, since a dialect may show none of those.
        """
        loop = asyncio.get_running_loop()
        tick = loop.call_later(tick_seconds, self._tick)
        try:
            while True:
                batch: Batch = [*self._unread[:_MOST_IN_A_BATCH]]
                del self._unread[:_MOST_IN_A_BATCH]
                if batch:
                    self._has_given_output = True
                if self._ending and not self._unread:
                    break
                if self._is_tick_due:
                    self._is_tick_due, tick = False, loop.call_later(tick_seconds, self._tick)
                    batch.append(None)
                yield batch
                while not (self._unread or self._ending or self._is_tick_due):
                    if self._catching_up:
                        self._note_caught_up()
                    self._reader = loop.create_future()
                    await self._reader
        finally:
            tick.cancel()
        if isinstance(self._ending, ApiError):
            yield batch
            raise self._ending
        yield [*batch, self._ending]

    async def collect(self) -> tuple[list[Output], Settled]:
        """The whole reply, with one output for each choice. Its reader is woken only at the end."""
        if not self._whole:
            self._is_collected = True
            self._note_caught_up()
            while not self._ending:
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
            if isinstance(self._ending, ApiError):
                raise self._ending
            outputs, self._unread = [*self._unread, self._ending.last_output], []
            self._whole = whole_choices(outputs, self.choice_count), self._ending
        return self._whole

    def _note_caught_up(self) -> None:
        if self._catching_up and not self._catching_up.done():
            self._catching_up.set_result(None)
        self._catching_up = None

    def _tick(self) -> None:
        self._is_tick_due = True
        self._wake_reader()


def whole_choices(outputs: Iterable[Output], choice_count: int) -> list[Output]:
    by_choice: list[list[Output]] = [[] for _ in range(choice_count)]
    for output in outputs:
        by_choice[output.choice].append(output)
    return [Output.joined(one) for one in by_choice]
