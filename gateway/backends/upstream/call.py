import asyncio
from collections import deque
from collections.abc import Callable

import structlog

from engine.messages import Allowance
from gateway.backends.interface import Job, Listener
from gateway.backends.output import FinishReason
from gateway.backends.upstream import wire
from gateway.backends.upstream.choice import UpstreamChoice
from gateway.backends.upstream.client import Exchange, ExchangeError, Receiver
from gateway.backends.upstream.counting import Tally
from gateway.errors import ApiError, invalid, model_failed

_MOST_BUFFERED_BYTES = 16 * 1024 * 1024
_USAGE_SECONDS = 5.0  # how long a finished reply waits for its usage and the end of the answer
_FAILED_REASONS = ("abort", "error")
_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}

_log = structlog.get_logger()


class UpstreamCall:
    """One job at the upstream. Reading no further holds it back, and closing the connection stops it."""

    def __init__(
        self,
        model: str,
        job: Job,
        max_tokens: int | None,
        listener: Listener,
        send: Callable[[Receiver], Exchange],
        on_ended: Callable[["UpstreamCall"], None],
    ) -> None:
        self._model = model
        self._listener: Listener | None = listener
        self._on_ended = on_ended
        self._allowance = job.allowance
        self._max_tokens = max_tokens
        self._open_choices = {
            index: UpstreamChoice(index, job.sampling.stop) for index in range(job.sampling.n)
        }
        self._tally = Tally(job.rendered, job.sampling.n)
        self._status = 0
        self._is_stream = self._has_all = self._said_done = self._was_cut = False
        self._unparsed = b""
        self._chunks: deque[wire.Chunk] = deque()
        self._giving_up: asyncio.TimerHandle | None = None
        self._exchange = send(self)

    def allow(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._advance()

    def abort(self) -> None:
        if self._listener and self._open_choices:
            asyncio.get_running_loop().call_soon(self.end)

    def end(self, failure: ApiError | None = None) -> None:
        if listener := self._listener:
            self._listener = None
            if self._giving_up:
                self._giving_up.cancel()
            self._exchange.close()
            self._on_ended(self)
            listener.ended(failure or self._tally.work(aborted=bool(self._open_choices)))

    def on_head(self, status: int, content_type: bytes) -> None:
        self._status, self._is_stream = status, status == 200 and b"json" not in content_type
        if status == 200 and self._listener:
            self._listener.started(None)

    def on_data(self, data: bytes) -> None:
        self._unparsed += data
        if self._is_stream:
            events, _, self._unparsed = self._unparsed.rpartition(b"\n")
            self._advance(events)
        if len(self._unparsed) > _MOST_BUFFERED_BYTES:
            self._break_off("its answer is too long")

    def on_end(self, error: ExchangeError | None) -> None:
        if error:
            self._break_off(str(error))
        elif self._status == 200:
            self._has_all = True
            self._advance(self._unparsed)
        elif self._status in (400, 413, 422):
            reason = wire.error_message(self._unparsed) or "it gave no reason."
            self.end(invalid(None, f"The model refused the request: {reason}"))
        elif self._status in (429, 503):
            self.end(model_failed("The model is overloaded."))
        else:
            hint = "; check its url and model" if self._status == 404 else ""
            self._break_off(f"it answered with status {self._status}{hint}")

    def _advance(self, received: bytes = b"") -> None:
        if self._listener is None:
            return
        try:
            if received:
                self._chunks += wire.read_events(received) if self._is_stream else [wire.read_whole(received)]
                self._said_done |= not self._is_stream or wire.says_done(received)
            while (may_go_on := self._keep_to_allowance()) and self._chunks:
                self._take(self._chunks.popleft())
        except ExchangeError as error:
            self._break_off(str(error))
        else:
            self._pass_on(may_go_on)

    def _pass_on(self, may_go_on: bool) -> None:
        if self._said_done and may_go_on and any(self._tally.produced):
            for choice in sorted(self._open_choices):  # some servers give no finish reason, or ignore `n`
                self._send(choice, "stop")
        for choice in [index for index, open_choice in self._open_choices.items() if open_choice.has_news]:
            self._send(choice, None)
        self._exchange.set_reading(may_go_on)
        if not self._open_choices and (self._was_cut or self._has_all):
            self.end()
        elif not self._open_choices and self._giving_up is None:
            self._giving_up = asyncio.get_running_loop().call_later(_USAGE_SECONDS, self.end)
        elif self._has_all and may_go_on:
            self._break_off("its answer ended before the reply did")

    def _take(self, chunk: wire.Chunk) -> None:
        if chunk.error:
            raise ExchangeError("it sent an error event")
        for choice in chunk.choices or ():
            if choice.finish_reason in _FAILED_REASONS:
                raise ExchangeError("it gave up on the reply")
            if not (open_choice := self._open_choices.get(choice.index)):
                continue
            text, is_reasoning = open_choice.add(choice)
            self._tally.add(choice.index, text, chunk.usage, ends_it=bool(choice.finish_reason))
            if is_reasoning:
                open_choice.reasoning_tokens = self._tally.produced[choice.index]
            if choice.finish_reason:
                self._send(choice.index, _REASONS.get(choice.finish_reason, "stop"))
        if chunk.usage and not (chunk.choices and self._open_choices) and not self._was_cut:
            self._tally.add_total(chunk.usage, stands_alone=not chunk.choices or not self._is_stream)

    def _keep_to_allowance(self) -> bool:
        """Whether reading may go on. Choices that have used up a final allowance are ended here."""
        tokens, produced = self._allowance.tokens, self._tally.produced
        if self._max_tokens and tokens >= self._max_tokens:
            return True  # the upstream ends there by itself
        spent = [choice for choice in self._open_choices if produced[choice] >= tokens]
        if not self._allowance.final:
            return not spent
        for choice in spent:
            self._tally.cut(choice, tokens)
            self._was_cut = True
            self._send(choice, "length")
        return True

    def _send(self, choice: int, reason: FinishReason | None) -> None:
        output = self._open_choices[choice].take(reason)
        if reason:
            del self._open_choices[choice]
        if self._listener:
            self._listener.produced(output, self._tally.produced[choice])

    def _break_off(self, cause: str) -> None:
        """A reply that is whole stands, even if its usage never came."""
        if self._open_choices and self._listener:
            _log.error("upstream failed", model=self._model, cause=cause)
            self.end(ApiError(502, "upstream_failed", "The model failed. This request costs nothing."))
        self.end()
