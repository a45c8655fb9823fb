"""One job at an upstream: from the bytes of its answer to the backend's events."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from aiohttp import ClientError, ClientResponse
from aiohttp.http import HttpProcessingError

from saltgate.gateway import sse
from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.interface import Job, JobEvent, JobOutput, JobStarted
from saltgate.gateway.backends.output import FinishReason
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.choice import UpstreamChoice
from saltgate.gateway.backends.upstream.counting import UsageCounter
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.errors import invalid, model_failed

EXCHANGE_ERRORS = (UpstreamError, sse.EventTooLongError, ClientError, HttpProcessingError, TimeoutError)

_SILENCE_SECONDS = 600
_USAGE_SECONDS = 5.0  # how long a finished reply waits for its usage and the end of the answer
_FAILED_REASONS = ("abort", "error")
_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}


class UpstreamCall:
    """Reads an upstream's answer as far as the job's allowance goes.

    Reading no further holds the upstream back, and closing the connection stops it.
    """

    def __init__(self, job: Job, max_tokens: int | None) -> None:
        self._control = job.control
        self._max_tokens = max_tokens
        self._open_choices = {
            index: UpstreamChoice(job.first_choice + index, job.sampling.stop)
            for index in range(job.sampling.n)
        }
        self._counter = UsageCounter(job.rendered, job.sampling.n)
        self._events: sse.EventReader | None = None  # if the answer is a stream
        self._said_done = self._was_cut = False
        self._unsent: list[JobOutput] = []
        self._usage_deadline = 0.0

    async def events(self, send: Callable[[], Awaitable[ClientResponse]]) -> AsyncIterator[JobEvent]:
        """Raises one of `EXCHANGE_ERRORS` if the upstream fails, and `ApiError` if it refuses."""
        response = None
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                response = await self._control.unless_aborted(send)
            if response.status != 200:
                raise await self._refusal(response)
            if "json" not in response.headers.get("content-type", ""):  # some servers do not stream
                self._events = sse.EventReader()
            yield JobStarted(None)
            has_more = True
            while has_more and (self._open_choices or not self._was_cut):
                chunks, has_more = await self._read_chunks(response), not response.content.at_eof()
                while True:
                    allowance, may_go_on = self._control.allowance, self._take_allowed(chunks)
                    while self._unsent:
                        yield self._unsent.pop(0)
                    if may_go_on:
                        break
                    await self._control.wait_for_other_than(allowance)
            if self._open_choices:
                raise UpstreamError("its answer ended before the reply did")
        except AbortedError:
            pass
        except EXCHANGE_ERRORS:
            if self._open_choices:  # a reply that is whole stands, even if its usage never came
                raise
        finally:
            if response and (connection := response.connection):  # the answer has not ended
                if connection.transport:
                    connection.transport.abort()  # a polite close would let it generate on, unbilled
                response.close()
        for output in self._unsent:
            yield output
        yield self._counter.usage(aborted=bool(self._open_choices))

    async def _refusal(self, response: ClientResponse) -> Exception:
        if response.status in (400, 413, 422):
            reason = wire.error_message(await self._read_all(response)) or "it gave no reason."
            return invalid(None, f"The model refused the request: {reason}")
        if response.status in (429, 503):
            return model_failed("The model is overloaded.")
        hint = "; check its url and model" if response.status == 404 else ""
        return UpstreamError(f"it answered with status {response.status}{hint}")

    async def _read_chunks(self, response: ClientResponse) -> deque[wire.Chunk]:
        if self._events is None:
            self._said_done = True
            return deque([wire.read_whole(await self._read_all(response))])
        events = self._events.feed(await self._read(response), is_last=response.content.at_eof())
        self._said_done |= sse.DONE in events
        return deque(wire.read_chunks(events))

    async def _read_all(self, response: ClientResponse) -> bytes:
        body = bytearray()
        while piece := await self._read(response):
            body += piece
            if len(body) > sse.MAX_EVENT_BYTES:
                raise UpstreamError("its answer is too long")
        return bytes(body)

    async def _read(self, response: ClientResponse) -> bytes:
        """The next bytes. A reply that is complete waits a while for its usage, even after an abort."""
        if self._open_choices:
            return await self._control.unless_aborted(lambda: _next_bytes(response))
        self._usage_deadline = self._usage_deadline or asyncio.get_running_loop().time() + _USAGE_SECONDS
        async with asyncio.timeout_at(self._usage_deadline):
            return await _next_bytes(response)

    def _take_allowed(self, chunks: deque[wire.Chunk]) -> bool:
        """Takes chunks until none is left or the allowance is used up. Returns whether reading may go on."""
        # An upstream whose `max_tokens` is within the allowance ends there by itself.
        is_bounded = self._max_tokens and self._max_tokens <= self._control.allowance.tokens
        while (may_go_on := bool(is_bounded) or self._keep_to_allowance()) and chunks:
            self._take(chunks.popleft())
        if self._said_done and may_go_on and any(self._counter.produced):
            for choice in sorted(self._open_choices):  # some servers give no finish reason, or ignore `n`
                self._send(choice, "stop")
        for choice in [index for index, open_choice in self._open_choices.items() if open_choice.has_news]:
            self._send(choice, None)
        return may_go_on

    def _take(self, chunk: wire.Chunk) -> None:
        if chunk.error:
            raise UpstreamError("it sent an error event")
        for event in chunk.choices or ():
            if (reason := event.finish_reason) in _FAILED_REASONS:
                raise UpstreamError("it gave up on the reply")
            if choice := self._open_choices.get(event.index):
                self._counter.add(event, choice.add(event), chunk.usage)
                if choice.is_reasoning:
                    choice.reasoning_tokens = self._counter.produced[event.index]
                if reason:
                    self._send(event.index, _REASONS.get(reason, "stop"))
        if not (chunk.choices and self._open_choices) and chunk.usage and not self._was_cut:
            self._counter.add_total(chunk.usage, stands_alone=not (chunk.choices and self._events))

    def _keep_to_allowance(self) -> bool:
        """Whether reading may go on. Choices that have used up a final allowance are ended here."""
        tokens, produced = self._control.allowance.tokens, self._counter.produced
        spent = [choice for choice in self._open_choices if produced[choice] >= tokens]
        if not self._control.allowance.final:
            return not spent
        for choice in spent:
            self._counter.cut(choice, tokens)
            self._was_cut = True
            self._send(choice, "length")
        return True

    def _send(self, choice: int, reason: FinishReason | None) -> None:
        output = self._open_choices[choice].take(reason)
        if reason:
            del self._open_choices[choice]
        self._unsent.append(JobOutput(output, self._counter.produced[choice]))


async def _next_bytes(response: ClientResponse) -> bytes:
    """More of the body, or nothing at its end.

    aiohttp's `readany` alone would drop what arrived before a disconnect, and hang after a broken chunk.
    """
    for _ in range(_SILENCE_SECONDS):
        if (piece := response.content._read_nowait(-1)) or response.content.at_eof():
            return piece
        if not (response.connection and response.connection.transport):
            raise UpstreamError("its answer broke off")
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await response.content.readany()
    raise TimeoutError
