import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec
import structlog

from engine.messages import Allowance, Delta, FinishReason
from gateway.backends.interface import Job, Listener
from gateway.backends.upstream import wire
from gateway.backends.upstream.counting import Tally
from gateway.errors import ApiError, invalid, model_failed

_MOST_BUFFERED_BYTES = 16 * 1024 * 1024
_USAGE_SECONDS = 2.0  # how long a finished reply's usage is waited for after its client has left
_FAILED_REASONS = ("abort", "error")

_chunks = msgspec.json.Decoder(wire.Chunk)
_log = structlog.get_logger()

Post = Callable[[], Awaitable[aiohttp.ClientResponse]]


class _BadAnswerError(Exception):
    """Its text is ours, so it can be logged. An upstream's own words may quote the prompt."""


class UpstreamCall:
    """One job's HTTP exchange. Closing the connection is what makes the upstream stop."""

    def __init__(self, model: str, post: Post, job: Job, listener: Listener) -> None:
        self._model = model
        self._listener = listener
        self._allowance = job.allowance
        self._allowed = asyncio.Event()
        # An upstream that was told where to end is left to it.
        self._ends_itself = job.allowance.final or job.sampling.max_tokens is not None
        self._open_choices = set(range(job.sampling.n))
        self._tally = Tally(job.rendered, job.sampling.n)
        self._failure: ApiError | None = None
        self._was_cut = False
        self.task = asyncio.create_task(self._exchange(post))
        self.task.add_done_callback(self._end)

    def allow(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._allowed.set()

    def abort(self) -> None:
        if self._open_choices:
            self.task.cancel()
        elif not self.task.done():
            asyncio.get_running_loop().call_later(_USAGE_SECONDS, self.task.cancel)

    def fail(self) -> None:
        self._failure = model_failed("The server is stopping.")
        self.task.cancel()

    async def _exchange(self, post: Post) -> None:
        async with await post() as response:
            if response.status != 200:
                raise self._refusal(response, await response.content.read(64 * 1024))
            self._listener.started(None)
            if response.content_type == "application/json":
                await self._take(_chunks.decode(await response.read()))
            else:
                await self._read_events(response.content)
        if self._open_choices:
            raise _BadAnswerError("its answer ended before the reply did")

    async def _read_events(self, content: aiohttp.StreamReader) -> None:
        unfinished = b""
        while data := await content.readany():
            *lines, unfinished = (unfinished + data).split(b"\n")
            if len(unfinished) > _MOST_BUFFERED_BYTES:
                raise _BadAnswerError("it sent an event that is too long")
            for line in lines:
                if line.startswith(b"data:") and (payload := line[5:].strip()) and payload != b"[DONE]":
                    await self._take(_chunks.decode(payload))
                    if self._was_cut and not self._open_choices:
                        return

    async def _take(self, chunk: wire.Chunk) -> None:
        if chunk.error:
            raise _BadAnswerError("it sent an error event")
        for choice in chunk.choices or ():
            if choice.index in self._open_choices:
                await self._take_choice(choice, chunk.usage)
        if chunk.usage and not self._open_choices and not self._was_cut:
            self._tally.final = chunk.usage

    async def _take_choice(self, choice: wire.Choice, usage: wire.Usage | None) -> None:
        if choice.finish_reason in _FAILED_REASONS:
            raise _BadAnswerError("it gave up on the reply")
        content = choice.delta or choice.message or wire.Content(choice.text)
        has_content = bool(content.content or content.reasoning_content or content.reasoning)
        produced = self._tally.add(choice.index, usage, has_content=has_content)
        reason: FinishReason | None = None
        if choice.finish_reason:
            reason = "length" if choice.finish_reason == "length" else "stop"
        else:
            await self._wait_for_allowance(choice.index, produced)
        if (
            self._allowance.final
            and not self._ends_itself
            and produced >= self._allowance.tokens
            and not reason
        ):
            # An event may bring several tokens. Those past the money are not charged.
            reason, self._was_cut = "length", True
            self._tally.produced[choice.index] = self._allowance.tokens
        if reason:
            self._open_choices.remove(choice.index)
        logprobs = choice.logprobs.by_token() if choice.logprobs else []
        self._listener.produced(
            Delta("", choice.index, [], content.content or "", logprobs, reason), produced
        )

    async def _wait_for_allowance(self, choice: int, produced: int) -> None:
        """Reading no further holds the upstream back too."""
        while not self._allowance.final and produced >= self._allowance.tokens:
            self._allowed.clear()
            self._listener.produced(Delta("", choice, [], "", [], None), produced)
            await self._allowed.wait()

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> Exception:
        if response.status in (400, 413, 422):
            return invalid(
                None, f"The model refused the request: {wire.error_message(body) or 'no reason given'}"
            )
        if response.status in (429, 503):
            return model_failed("The model is overloaded.")
        return _BadAnswerError(f"it answered with status {response.status}")

    def _end(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ApiError):
            self._failure = error
        elif error and self._open_choices:
            _log.error("upstream failed", model=self._model, cause=cause_of(error))
            self._failure = ApiError(502, "upstream_failed", "The model failed. This request costs nothing.")
        self._listener.ended(self._failure or self._tally.work(aborted=bool(self._open_choices)))


def cause_of(error: BaseException) -> str:
    """For the log: nothing that the upstream wrote."""
    quotable = isinstance(error, _BadAnswerError | aiohttp.ClientConnectorError)
    return str(error) if quotable else type(error).__name__
