import asyncio
from collections.abc import AsyncIterator
from functools import partial

import msgspec
import structlog

from billing.clock import Clock
from billing.errors import StoreError
from billing.metering.recorder import UsageRecorder
from billing.metering.schemas import UsageRecord
from engine.messages import Delta, Event, Failed, Finished, Generate, Started
from gateway.backends.embedded import EmbeddedBackend
from gateway.errors import ApiError, database_unavailable
from gateway.inference.request import Settled
from gateway.inference.settlement import Admission, usage_record

_log = structlog.get_logger()


class Reply:
    """An admitted request, from generation to settlement.

    It settles in a task of its own, exactly once, whatever becomes of the client and of its handler.
    """

    def __init__(
        self,
        admission: Admission,
        generations: list[Generate],
        backend: EmbeddedBackend,
        recorder: UsageRecorder,
        clock: Clock,
    ) -> None:
        self.admission = admission
        self.choice_count = sum(generation.sampling.n for generation in generations)
        self._generation_ids = [generation.request_id for generation in generations]
        self._backend = backend
        self._open_choices = self.choice_count
        self._last_delta: Delta | None = None
        self._endings: list[Finished | Failed] = []
        self._ended = asyncio.Event()
        self._started: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
        self._outbox: asyncio.Queue[Delta | Settled | ApiError] = asyncio.Queue()
        self.settlement = asyncio.create_task(self._settle(recorder, clock))
        for index, generation in enumerate(generations):
            backend.generate(generation, partial(self._receive, index * generation.sampling.n))

    async def wait_until_started(self) -> None:
        """Return once the engine has scheduled the request, or raise `ApiError` if it ended before that."""
        if error := await asyncio.shield(self._started):
            raise error

    async def events(self) -> AsyncIterator[Delta | Settled]:
        """Deltas, then `Settled`. Raises `ApiError` if the reply does not get that far."""
        while isinstance(event := await self._outbox.get(), Delta):
            yield event
        if isinstance(event, ApiError):
            raise event
        yield event

    async def collect(self) -> tuple[list[Delta], Settled]:
        """The whole reply, with one delta for each choice."""
        parts: list[list[Delta]] = [[] for _ in range(self.choice_count)]
        async for event in self.events():
            delta = event if isinstance(event, Delta) else event.last_delta
            parts[delta.choice].append(delta)
        assert isinstance(event, Settled)
        return [Delta.joined(deltas) for deltas in parts], event

    def cancel(self) -> None:
        """Stop generating. What was done until then is billed."""
        for generation_id in self._generation_ids:
            self._backend.abort(generation_id)

    def _receive(self, first_choice: int, event: Event) -> None:
        match event:
            case Started():
                self._mark_started()
            case Delta():
                delta = msgspec.structs.replace(event, choice=first_choice + event.choice)
                self._open_choices -= delta.finish_reason is not None
                if self._open_choices:
                    self._outbox.put_nowait(delta)
                else:
                    self._last_delta = delta
            case Finished() | Failed():
                self._endings.append(event)
                if len(self._endings) == len(self._generation_ids):
                    self._ended.set()
                elif isinstance(event, Failed):
                    self.cancel()

    async def _settle(self, recorder: UsageRecorder, clock: Clock) -> None:
        outcome: Settled | ApiError = database_unavailable()
        try:
            await self._ended.wait()
            record = usage_record(self.admission, self._endings, clock())
            try:
                await recorder.record(record)
            except StoreError as error:
                _log.error("request not billed", **_summary(record), cause=str(error))
            else:
                _log.info("request", **_summary(record))
                outcome = self._outcome(record)
        finally:
            self._outbox.put_nowait(outcome)
            self._mark_started(outcome if isinstance(outcome, ApiError) else None)

    def _outcome(self, record: UsageRecord) -> Settled | ApiError:
        reused_tokens = 0
        for ending in self._endings:
            if isinstance(ending, Failed):
                return ApiError(503, "model_unavailable", f"{ending.message} This request costs nothing.")
            reused_tokens += ending.reused_tokens
        if self._last_delta is None:
            return ApiError(499, "cancelled", "The request was cancelled.")
        return Settled(self._last_delta, record, reused_tokens)

    def _mark_started(self, error: ApiError | None = None) -> None:
        if not self._started.done():
            self._started.set_result(error)


def _summary(record: UsageRecord) -> dict[str, object]:
    return {
        "id": record.id,
        "tenant": record.tenant_id,
        "model": record.model,
        "status": record.status,
        "uncached": record.tokens.uncached,
        "cache_read": record.tokens.cache_read,
        "output": record.tokens.output,
        "cost": str(record.cost),
        "currency": record.currency,
    }
