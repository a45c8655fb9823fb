"""One job at an upstream: from the bytes of its answer to the backend's events."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from aiohttp import ClientResponse

from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.interface import Job, JobEvent, JobOutput, JobStarted
from saltgate.gateway.backends.output import FinishReason
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.choice import UpstreamChoice
from saltgate.gateway.backends.upstream.client import (
    EXCHANGE_ERRORS,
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
# llama.cpp's words for a reply that it cannot read. A caller can bring that about, so what came is billed.
_MALFORMED_REPLY = re.compile("Failed to parse input|produced output that does not match")


class UpstreamCall:
    """Reads an upstream's answer as far as the job's allowance goes.

    Reading no further holds the upstream back, and closing the connection stops it. The choice that ends last
    is held until the answer does, since its usage and even further calls may follow its finish reason.
    """

    def __init__(self, job: Job, request: UpstreamRequest) -> None:
        self.has_started = False
        self.upstream_id: str | None = None
        self._job = job
        self._control = job.control
        self._max_tokens = request.max_tokens
        self._own_stops = request.own_stops
        names = [tool.name for tool in request.chat.tools] if request.chat else ()
        self._choices = {
            index: UpstreamChoice(job.first_choice + index, job.sampling.stop, request.own_stops, names)
            for index in range(job.sampling.n)
        }
        self._open = set(self._choices)
        self._last: tuple[int, FinishReason] | None = None
        self._counter = UsageCounter(job.rendered, job.sampling.n, request.max_tokens, request.context)
        self._reader = wire.AnswerReader()
        self._was_cut = False
        self._unsent: list[JobOutput] = []
        self._usage_deadline = 0.0

    @property
    def has_output(self) -> bool:
        return any(self._counter.produced)

    @property
    def impossible_output(self) -> int:
        """A count of output that the upstream sent and that was not believed, or 0."""
        return self._counter.impossible_output

    @property
    def _is_bounded(self) -> bool:
        """Whether the upstream ends within the allowance by itself."""
        return self._max_tokens is not None and self._max_tokens <= self._control.allowance.tokens

    async def events(self, send: Callable[[], Awaitable[ClientResponse]]) -> AsyncIterator[JobEvent]:
        """Raises one of `EXCHANGE_ERRORS` if the upstream fails or refuses.

        The job starts with the first event that has a choice, since a refusal may come as an event too.
        """
        response = None
        try:
            response = await self._control.unless_aborted(send)
            if response.status != 200:
                self._note_id(response.headers.get("x-request-id") or response.headers.get("request-id"))
                body = await self._control.unless_aborted(partial(whole_body, response))
                raise RefusalError.of_answer(response.status, body, response.headers)
            has_more = True
            while has_more and (self._open or not self._was_cut):
                piece, has_more = await self._read(response), not response.content.at_eof()
                read = self._reader.feed(piece, is_last=not has_more)
                if read and not self.upstream_id:
                    self._note_id(read[0].id)
                chunks = deque(
                    wire.with_text_joined(read) if self._is_bounded and not self._own_stops else read
                )
                while True:
                    allowance, may_go_on = self._control.allowance, self._take_allowed(chunks)
                    if (self._unsent or self._last) and not self.has_started:
                        self.has_started = True
                        yield JobStarted(None, self.upstream_id)
                    while self._unsent:
                        yield self._unsent.pop(0)
                    if may_go_on:
                        break
                    await self._control.wait_for_other_than(allowance)
            if self._open:
                raise UpstreamError("its answer ended before the reply did")
        except AbortedError:
            pass
        except EXCHANGE_ERRORS:
            if self._open:  # a reply that is whole stands, even if its usage never came
                raise
        finally:
            if response:
                hang_up(response)
        if self._last:
            self._send_last(*self._last)
            if not self.has_started:
                yield JobStarted(None, self.upstream_id)
        for output in self._unsent:
            yield output
        yield self._counter.usage(aborted=bool(self._open))

    def _note_id(self, given: object) -> None:
        if given and isinstance(given, str):
            self.upstream_id = wire.printable(given)

    async def _read(self, response: ClientResponse) -> bytes:
        """The next bytes. A reply that is complete waits a while for its usage, even after an abort."""
        if self._open:
            return await self._control.unless_aborted(partial(next_bytes, response))
        self._usage_deadline = self._usage_deadline or asyncio.get_running_loop().time() + _USAGE_SECONDS
        if asyncio.get_running_loop().time() > self._usage_deadline:
            raise TimeoutError
        async with asyncio.timeout_at(self._usage_deadline):
            return await next_bytes(response)

    def _take_allowed(self, chunks: deque[wire.Chunk]) -> bool:
        """Takes chunks until none is left or the allowance is used up. Returns whether reading may go on."""
        is_bounded = self._is_bounded
        while (may_go_on := is_bounded or self._keep_to_allowance()) and chunks:
            self._take(chunks.popleft())
        if self._open and self._reader.is_done and may_go_on and (self.has_output or self._counter.has_total):
            self._end_without_reasons()
        for index in self._open:
            if self._choices[index].has_news:
                self._send(index, None)
        return may_go_on

    def _take(self, chunk: wire.Chunk) -> None:
        if (chunk.error or chunk.message or chunk.x_groq) and chunk.failure:
            return self._take_error(RefusalError.of_event(chunk.failure))
        reported, has_ended = chunk.usage or (chunk.x_groq.usage if chunk.x_groq else None), False
        usage = reported.counts() if reported else None
        running = chunk.timings.counts() if chunk.timings and not usage else usage
        for event in chunk.choices or ():
            if reason := event.finish_reason:
                if reason in _FAILED_REASONS:
                    raise UpstreamError("it gave up on the reply")
                running = usage = event.usage.counts() if event.usage else running
                has_ended = True
            if (index := event.index or 0) in self._choices:
                self._take_event(index, event, running)
        if usage and not self._was_cut and (has_ended or not (chunk.choices and self._open)):
            self._counter.add_total(usage, stands_alone=not (has_ended and self._reader.is_stream))
        return None

    def _take_event(self, index: int, event: wire.ChunkChoice, usage: wire.Counts | None) -> None:
        choice, counter, reason = self._choices[index], self._counter, event.finish_reason
        is_echo = self._job.sampling.echo and not counter.produced[index]
        text = choice.add(event, is_echo=is_echo)
        counter.add(index, text[:1] if is_echo else text, usage, is_last=bool(reason))
        if choice.is_reasoning:
            choice.reasoning_tokens = counter.produced[index]
        if index not in self._open:
            return
        if choice.has_own_stop:  # the upstream goes on, and only its end may tell the usage
            counter.cut(index, counter.produced[index])
            self._end(index, "stop")
        elif reason:
            self._end(index, _REASONS.get(reason.lower(), "stop"))

    def _take_error(self, error: RefusalError) -> None:
        if not (self.has_output and error.mentions(_MALFORMED_REPLY)):
            raise error
        for index in sorted(self._open):
            self._end(index, "grammar_failed")

    def _keep_to_allowance(self) -> bool:
        """Whether reading may go on. Choices that have used up a final allowance are ended here."""
        tokens, produced = self._control.allowance.tokens, self._counter.produced
        spent = [index for index in self._open if produced[index] >= tokens]
        if not self._control.allowance.final:
            return not spent
        for index in spent:
            self._counter.cut(index, tokens)
            self._choices[index].is_closed = self._was_cut = True
            self._end(index, "length")
        return True

    def _end_without_reasons(self) -> None:
        """Some servers give no finish reason, or ignore `n`."""
        for index in sorted(self._open):
            if index and not self._counter.produced[index]:
                self._job.omissions.add("n", "The model's server gave fewer choices, so the rest are empty.")
            self._end(index, "stop")

    def _end(self, index: int, reason: FinishReason) -> None:
        self._open.remove(index)
        self._counter.stopped_choices += reason == "stop"
        if self._open:
            self._send(index, reason)
        else:
            self._last = index, reason

    def _send_last(self, index: int, reason: FinishReason) -> None:
        """Only the usage tells of reasoning that a server hides, so the last output makes that up."""
        if reported := self._counter.reasoning_tokens:
            others = sum(one.reasoning_tokens for number, one in self._choices.items() if number != index)
            self._choices[index].reasoning_tokens = max(reported - others, 0)
        self._send(index, reason)

    def _send(self, index: int, reason: FinishReason | None) -> None:
        tokens = self._counter.delivered(index)
        output = self._choices[index].take(reason, is_at_limit=tokens == self._max_tokens)
        self._unsent.append(JobOutput(output, tokens))
