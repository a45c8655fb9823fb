"""An upstream's side of embedding and reranking: the tokens to hold, and a job's events."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from saltgate.engine.errors import ContextLengthError
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.interface import BackendUsage, Job, JobEvent, JobOutput, JobStarted, Rendered
from saltgate.gateway.backends.output import Output
from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient
from saltgate.gateway.backends.upstream.encoder_call import EncoderCall
from saltgate.gateway.backends.upstream.encoder_probe import sample_of
from saltgate.gateway.backends.upstream.monitor import UpstreamMonitor
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.encoding import (
    MAX_TOKENS,
    EncoderInputs,
    Encoding,
    Input,
    check_kind,
    check_token_ids,
    too_many_tokens,
)
from saltgate.gateway.errors import invalid
from saltgate.gateway.fairness import requester

_BYTES_PER_TOKEN = 4
_MOST_ADDED_TOKENS = {"embedding": 8, "reranking": 128}  # a decoder reranks within a template
_SOON_SECONDS = 2
_CANNOT_TRUNCATE = "This model's server does not truncate as asked."


class UpstreamEncoder:
    def __init__(
        self, name: str, client: UpstreamClient, monitor: UpstreamMonitor, tokenizer: Tokenizer | None
    ) -> None:
        self._name = name
        self._client = client
        self._monitor = monitor
        self._tokenizer = tokenizer

    @property
    def sample(self) -> bytes:
        return self._monitor.encoder.sample if self._monitor.encoder else b""

    async def answers(self) -> bool:
        if (found := self._monitor.encoder) is None:  # it has yet to answer a probe
            return False
        try:
            async with asyncio.timeout(_SOON_SECONDS):
                await sample_of(self._client, self._monitor.profile, found.kind, found.form)
        except EXCHANGE_ERRORS:
            return False
        return True

    async def render(self, inputs: Sequence[Input], encoding: Encoding) -> Rendered:
        profile = await self._monitor.best_profile()
        check_kind(self._name, self._monitor.model_kind, encoding.kind)
        # OpenAI's ids are the ones that clients send unasked, and another Saltgate checks for itself.
        if profile.kind.name not in ("openai", "saltgate"):
            check_token_ids(inputs, encoding, *(self._tokenizer.frame if self._tokenizer else ([], [])))
        if (size := len(self.sample) // 4) and (encoding.dimensions or 0) > size:
            raise invalid("dimensions", f"'dimensions' may be at most {size} for this model.")
        if self._tokenizer:
            return await requester.current().in_thread(partial(self._counted, inputs, encoding))
        return await requester.in_thread_if_large(self._counted, inputs, encoding)

    async def execute(self, job: Job, headers: Mapping[str, str]) -> AsyncIterator[JobEvent]:
        """Raises one of `EXCHANGE_ERRORS`. A job that is left before its answer costs nothing."""
        asked, found = job.rendered.inputs, self._monitor.encoder
        call = EncoderCall(self._monitor.profile, found.form if found else "float", asked, job.passed_fields)
        unheeded = None if call.truncates_as_asked else asked.encoding.truncation
        try:
            answer = await job.control.unless_aborted(partial(call.answer, self._client, headers))
        except AbortedError:
            yield BackendUsage(aborted=True)
            return
        except RefusalError as refusal:
            if unheeded and refusal.is_past_the_context:
                refusal.words += f" {_CANNOT_TRUNCATE}"
            raise
        if unheeded:
            job.omissions.add(unheeded, _CANNOT_TRUNCATE)
        values = _cut_to(asked.encoding.dimensions, answer.rows).tobytes()
        yield JobStarted(None, answer.upstream_id)
        yield JobOutput(Output(0, [], finish_reason="stop", values=values), 0)
        yield BackendUsage(answer.tokens or job.rendered.likely_tokens, estimated=not answer.tokens)

    def _counted(self, inputs: Sequence[Input], encoding: Encoding) -> Rendered:
        """No token is shorter than a byte, and no input is read past the context."""
        context = self._monitor.context or MAX_TOKENS
        query_most, query_likely = self._count(encoding.query or "")
        most = likely = 0
        for one in inputs:
            own_most, own_likely = self._count(one)
            most += min(query_most + own_most + _MOST_ADDED_TOKENS[encoding.kind], context)
            likely += min(query_likely + own_likely, context)
            if likely > MAX_TOKENS:
                raise too_many_tokens(encoding)
        return Rendered(EncoderInputs(encoding, inputs), most, estimate=likely)

    def _count(self, one: Input) -> tuple[int, int]:
        """Its tokens: at the most, and most likely."""
        if not isinstance(one, str) or not one:
            return len(one), len(one)
        if self._tokenizer is None:
            return (size := len(one.encode())), -(-size // _BYTES_PER_TOKEN)
        context = self._monitor.context or MAX_TOKENS
        try:
            tokens = len(self._tokenizer.encode(one, context))
        except ContextLengthError:  # whether that is an error is the server's to say
            tokens = context
        return tokens, tokens


def _cut_to(dimensions: int | None, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Some servers ignore `dimensions`. A vector that is cut here keeps its length, which is usually 1."""
    if dimensions is None or dimensions == rows.shape[1]:
        return rows
    if dimensions > rows.shape[1]:
        raise UpstreamError("its vectors have fewer dimensions than were asked for")
    cut, tiny = rows[:, :dimensions], np.finfo(np.float32).tiny
    scale = np.linalg.norm(rows, axis=1) / np.maximum(np.linalg.norm(cut, axis=1), tiny)
    return np.asarray(cut * scale[:, None], "<f4")
