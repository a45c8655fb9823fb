"""One job at an upstream: from the bytes of its answer to the backend's events."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import ClientResponse
from msgspec.structs import replace

from saltgate.gateway import sse
from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.interface import Job, JobEvent, JobOutput, JobStarted
from saltgate.gateway.backends.output import FinishReason
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.choice import UpstreamChoice
from saltgate.gateway.backends.upstream.client import (
    EXCHANGE_ERRORS,
    SILENCE_SECONDS,
    hang_up,
    next_bytes,
    whole_body,
)
from saltgate.gateway.backends.upstream.counting import UsageCounter
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.request import UpstreamRequest
from saltgate.gateway.backends.upstream.wire import UpstreamError

_USAGE_SECONDS = 5.0  # how long a finished reply waits for its usage and the end of the answer
_FAILED_REASONS = ("abort", "aborted", "error", "server_interrupted", "insufficient_system_resource")
_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}


class UpstreamCall:
    """Reads an upstream's answer as far as the job's allowance goes.

    Reading no further holds the upstream back, and closing the connection stops it.
    """

    def __init__(self, job: Job, request: UpstreamRequest) -> None:
        self.has_started = False
        self._job = job
        self._control = job.control
        self._max_tokens = request.max_tokens
        names = [tool.name for tool in request.chat.tools] if request.chat else ()
        self._open_choices = {
            index: UpstreamChoice(job.first_choice + index, job.sampling.stop, request.own_stops, names)
            for index in range(job.sampling.n)
        }
        self._counter = UsageCounter(job.rendered, job.sampling.n)
        self._events: sse.EventReader | None = None  # if the answer is a stream
        self._said_done = self._was_cut = False
        self._unsent: list[JobOutput] = []
        self._ended_reasoning = 0  # tokens, in the choices that have ended
        self._usage_deadline = 0.0

    @property
    def has_output(self) -> bool:
        return any(self._counter.produced)

    async def events(self, send: Callable[[], Awaitable[ClientResponse]]) -> AsyncIterator[JobEvent]:
        """Raises one of `EXCHANGE_ERRORS` if the upstream fails or refuses.

        The job starts with the first event that has a choice, since a refusal may come as an event too.
        """
        response = None
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                response = await self._control.unless_aborted(send)
            if response.status != 200:
                raise RefusalError.of_answer(
                    response.status, await self._read_all(response), response.headers
                )
            if "json" not in response.headers.get("content-type", ""):  # some servers do not stream
                self._events = sse.EventReader()
            has_more = True
            while has_more and (self._open_choices or not self._was_cut):
                chunks, has_more = await self._read_chunks(response), not response.content.at_eof()
                while True:
                    allowance, may_go_on = self._control.allowance, self._take_allowed(chunks)
                    if self._unsent and not self.has_started:
                        self.has_started = True
                        yield JobStarted(None)
                    while len(self._unsent) > (not self._open_choices):  # the last waits for the usage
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
            if response:
                hang_up(response)
        if self._unsent and not self.has_started:
            yield JobStarted(None)
        for output in self._with_reported_reasoning(self._unsent):
            yield output
        yield self._counter.usage(aborted=bool(self._open_choices))

    def _with_reported_reasoning(self, last: list[JobOutput]) -> list[JobOutput]:
        """Only the usage tells of reasoning that a server hides, so the last output makes that up."""
        if last and (reported := self._counter.reasoning_tokens):
            output, tokens = last[-1]
            own = max(output.reasoning_tokens + reported - self._ended_reasoning, 0)
            last[-1] = JobOutput(replace(output, reasoning_tokens=own), tokens)
        return last

    async def _read_chunks(self, response: ClientResponse) -> deque[wire.Chunk]:
        if self._events is None:
            self._said_done = True
            return deque([wire.read_whole(await self._read_all(response))])
        events = self._events.feed(await self._read(response), is_last=response.content.at_eof())
        self._said_done |= sse.DONE in events
        return deque(wire.read_chunks(events))

    async def _read_all(self, response: ClientResponse) -> bytes:
        return await self._control.unless_aborted(lambda: whole_body(response))

    async def _read(self, response: ClientResponse) -> bytes:
        """The next bytes. A reply that is complete waits a while for its usage, even after an abort."""
        if self._open_choices:
            return await self._control.unless_aborted(lambda: next_bytes(response))
        self._usage_deadline = self._usage_deadline or asyncio.get_running_loop().time() + _USAGE_SECONDS
        async with asyncio.timeout_at(self._usage_deadline):
            return await next_bytes(response)

    def _take_allowed(self, chunks: deque[wire.Chunk]) -> bool:
        """Takes chunks until none is left or the allowance is used up. Returns whether reading may go on."""
        # An upstream whose `max_tokens` is within the allowance ends there by itself.
        is_bounded = self._max_tokens is not None and self._max_tokens <= self._control.allowance.tokens
        while (may_go_on := is_bounded or self._keep_to_allowance()) and chunks:
            self._take(chunks.popleft())
        if self._said_done and may_go_on and self.has_output:
            for choice in sorted(self._open_choices):  # some servers give no finish reason, or ignore `n`
                if not self._counter.produced[choice]:
                    self._job.omissions.add(
                        "n", "The model's server gave fewer choices, so the rest are empty."
                    )
                self._send(choice, "stop")
        for choice in [index for index, open_choice in self._open_choices.items() if open_choice.has_news]:
            self._send(choice, None)
        return may_go_on

    def _take(self, chunk: wire.Chunk) -> None:
        if chunk.error:
            raise RefusalError.of_event(chunk.error)
        counter, usage, has_ended = self._counter, chunk.usage, False
        running = chunk.timings.usage() if chunk.timings and not usage else usage
        for event in chunk.choices or ():
            if (reason := event.finish_reason) in _FAILED_REASONS:
                raise UpstreamError("it gave up on the reply")
            if event.usage or reason:
                running = usage = event.usage or running
            if choice := self._open_choices.get(index := event.index or 0):
                is_echo = self._job.sampling.echo and not counter.produced[index]
                text = choice.add(event, is_echo=is_echo)
                counter.add(index, text[:1] if is_echo else text, running, is_last=bool(reason))
                if choice.is_reasoning:
                    choice.reasoning_tokens = counter.produced[index]
                if reason or choice.stop_string:
                    has_ended, self._was_cut = True, self._was_cut or not reason
                    self._send(
                        index,
                        _REASONS.get(reason.lower(), "stop") if reason and not choice.stop_string else "stop",
                    )
        if usage and not self._was_cut and (has_ended or not (chunk.choices and self._open_choices)):
            counter.add_total(usage, stands_alone=not (has_ended and self._events))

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
        produced = self._counter.produced[choice]
        output = self._open_choices[choice].take(reason, is_at_limit=produced == self._max_tokens)
        if reason:
            del self._open_choices[choice]
            self._ended_reasoning += output.reasoning_tokens
        self._unsent.append(JobOutput(output, produced))
