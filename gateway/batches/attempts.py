"""Runs a batch's lines. Each has an idempotency key, so one that was billed is answered from its receipt."""

import asyncio
from contextlib import suppress

import msgspec

from saltgate.billing.content.batches.schemas import BatchLine, LineResult, StoredBatch
from saltgate.gateway.admission.counters import unspent
from saltgate.gateway.admission.refusals import OutOfMoneyError
from saltgate.gateway.batches import wire
from saltgate.gateway.callers import check_standing
from saltgate.gateway.dialects.routes import SERVE_BY_PATH
from saltgate.gateway.dialects.shared import reasoning_tokens
from saltgate.gateway.errors import ApiError, database_unavailable, invalid
from saltgate.gateway.http.errors import as_api_error
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import Origin
from saltgate.gateway.services import Services

_MOST_FAILURES = 3  # of a line that the model took, since it may be the cause
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30


class Attempts:
    def __init__(self, services: Services, batch: StoredBatch) -> None:
        self._services = services
        self._batch = batch
        self._replies: set[Reply] = set()
        self._stopped = asyncio.Event()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def wind_down(self) -> None:
        """Lets the running lines finish. Those that wait end with no result."""
        self._stopped.set()

    def stop(self, *, all_lines: bool) -> None:
        """Ends the running lines at no cost, and with no result.

        Unless it is `all_lines`, those that buy a lease go on, as the tenant keeps that.
        """
        self._stopped.set()
        for reply in self._replies:
            if all_lines or not (reply.prompt_tokens and reply.prompt_tokens.cache_write):
                reply.withdraw()

    async def run(self, line: BatchLine) -> LineResult | None:
        failures, pause = 0, _FIRST_PAUSE_SECONDS
        while not self.is_stopped:
            if isinstance(outcome := await self._try(line, may_run=True), LineResult):
                return outcome
            is_busy = outcome.is_early and outcome.status in (429, 503)
            failures += outcome.request_id is not None and not is_busy
            may_pass = _is_passing(outcome) or await self._is_money_held(outcome)
            if not (self.is_stopped or (may_pass and failures < _MOST_FAILURES)):
                return wire.refused(self._batch.id, line, outcome)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return None

    async def recall(self, line: BatchLine) -> LineResult | None:
        """The result of a line that was billed by a worker which then died."""
        while isinstance(outcome := await self._try(line, may_run=False), ApiError):
            if not _is_passing(outcome):
                return None
            await asyncio.sleep(_FIRST_PAUSE_SECONDS)
        return outcome

    async def _try(self, line: BatchLine, *, may_run: bool) -> LineResult | ApiError:
        try:
            body = msgspec.json.decode(line.body)
            if body.get("stream") not in (None, False):
                raise invalid("stream", "A batch's requests cannot stream.")
            origin = self._origin(line, may_run=may_run)
            response = await SERVE_BY_PATH[self._batch.endpoint](self._services, origin, body)
            self._replies.add(reply := response.reply)
            try:
                if self.is_stopped:
                    reply.withdraw()
                answer = await response.whole()
            finally:
                self._replies.remove(reply)
                reply.withdraw()  # if this task was cancelled
        except Exception as error:  # noqa: BLE001  (as a route would answer it)
            return as_api_error(error, self._batch.endpoint)
        outputs, settled = await reply.collect()
        return wire.answered(self._batch.id, line, answer, settled.record, reasoning_tokens(settled, outputs))

    async def _is_money_held(self, error: ApiError) -> bool:
        """Whether a line was refused for money that running requests hold, and may free again."""
        caller = self._services.catalog.caller_with(self._batch.key_id)
        if not (caller and isinstance(error, OutOfMoneyError)):
            return False
        async with self._services.database.snapshot() as tx:
            return await unspent(tx, caller, error.budgets) > error.room

    def _origin(self, line: BatchLine, *, may_run: bool) -> Origin:
        if (caller := self._services.catalog.caller_with(self._batch.key_id)) is None:
            raise database_unavailable()  # the key is so new that this worker has not heard of it
        objection = None if may_run else ApiError(404, "not_found", "This line did not run.")
        try:
            check_standing(caller, self._services.database.clock())
        except ApiError as error:
            objection = error
        return Origin(
            caller, key_of_line(self._batch.id, line.number), {}, is_batch=True, objection=objection
        )


def key_of_line(batch_id: str, number: int) -> str:
    """A line's idempotency key. No header can hold a line end, so no request of the tenant's own has it."""
    return f"\n{batch_id}/{number}"


def _is_passing(error: ApiError) -> bool:
    return error.status in (429, 502, 503, 504) or error.code == "idempotent_request_running"
