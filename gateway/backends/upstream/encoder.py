"""An upstream's side of embedding and reranking: the tokens to hold, and a job's events."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from saltgate.engine.pooling.tokenizer import InputTokenizer, too_many_tokens
from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.input_tokens import tokenize_inputs
from saltgate.gateway.backends.interface import BackendUsage, Job, JobEvent, JobOutput, JobStarted, Rendered
from saltgate.gateway.backends.output import Output
from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient
from saltgate.gateway.backends.upstream.encoder_call import EncoderCall, as_passed_on
from saltgate.gateway.backends.upstream.encoder_probe import sample_of
from saltgate.gateway.backends.upstream.monitor import UpstreamMonitor
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.encoding import (
    MAX_TOKENS,
    EncoderInputs,
    Encoding,
    Input,
    check_dimensions,
    check_kind,
    check_token_ids,
    rows_of,
)
from saltgate.gateway.fairness import requester

_BYTES_PER_TOKEN = 4
_MOST_ADDED_TOKENS = {"embedding": 8, "reranking": 128}  # a decoder reranks within a template
_SOON_SECONDS = 2
_CANNOT_TRUNCATE = "This model's server does not truncate as asked."


class UpstreamEncoder:
    def __init__(
        self, name: str, client: UpstreamClient, monitor: UpstreamMonitor, tokenizer: InputTokenizer | None
    ) -> None:
        self._name = name
        self._client = client
        self._monitor = monitor
        self._tokenizer = tokenizer

    @property
    def sample(self) -> bytes:
        return self._monitor.encoder.sample if self._monitor.encoder else b""

    @property
    def dimensions(self) -> int | None:
        return rows_of(self.sample, 1).size if self.sample else None

    async def answers(self) -> bool:
        if (found := self._monitor.encoder) is None:  # it has yet to answer a probe
            return False
        try:
            async with asyncio.timeout(_SOON_SECONDS):
                await sample_of(self._client, self._monitor.profile, found.kind, found.form)
        except EXCHANGE_ERRORS:
            return False
        return True

    async def render_inputs(self, inputs: Sequence[Input], encoding: Encoding) -> Rendered:
        profile = await self._monitor.best_profile()
        check_kind(self._name, self._monitor.model_kind, encoding.kind)
        # OpenAI's ids are the ones that clients send unasked, and another Saltgate checks for itself.
        if profile.kind.name not in ("openai", "saltgate"):
            check_token_ids(inputs, encoding, *(self._tokenizer.frame if self._tokenizer else ([], [])))
        check_dimensions(encoding, self.dimensions)
        passed, context = as_passed_on(encoding, profile), self._monitor.context or MAX_TOKENS
        if self._tokenizer is None:
            most, likely = await requester.in_thread_if_large(_by_size, inputs, passed, context)
        else:
            count = partial(_by_tokenizer, inputs, passed, self._tokenizer, context)
            most, likely = await requester.current().in_thread(count)
        if likely > MAX_TOKENS:
            raise too_many_tokens(MAX_TOKENS, encoding.param)
        return Rendered(EncoderInputs(encoding, inputs), most, estimate=likely)

    async def execute(self, job: Job, headers: Mapping[str, str]) -> AsyncIterator[JobEvent]:
        """Raises one of `EXCHANGE_ERRORS`. A job that is left before its answer costs nothing."""
        asked, found = job.rendered.inputs, self._monitor.encoder
        profile = self._monitor.profile
        form = found.form if found else "ollama" if profile.kind.name == "ollama" else "float"
        call = EncoderCall(profile, form, asked, job.passed_fields)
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


def _by_tokenizer(
    inputs: Sequence[Input], encoding: Encoding, tokenizer: InputTokenizer, context: int
) -> tuple[int, int]:
    """The tokens at the most, and most likely. They differ because a server may ignore a limit."""
    tokens = tokenize_inputs(inputs, encoding, tokenizer, context).tokens
    has_limit = encoding.most_tokens or encoding.most_document_tokens
    return max(tokens, _by_size(inputs, encoding, context)[0] if has_limit else 0), tokens


def _by_size(inputs: Sequence[Input], encoding: Encoding, context: int) -> tuple[int, int]:
    """The tokens at the most, and most likely. None is shorter than a byte, and none is past the context."""
    query, added = len((encoding.query or "").encode()), _MOST_ADDED_TOKENS[encoding.kind]
    longest = min(encoding.most_tokens or context, context)
    longest_document = (encoding.most_document_tokens or context) * _BYTES_PER_TOKEN
    most = likely = 0
    for one in inputs:
        size = len(one.encode()) if isinstance(one, str) else len(one)
        most += min(query + size + added, context)
        kept = query + min(size, longest_document)
        likely += min(-(-kept // _BYTES_PER_TOKEN) if isinstance(one, str) else size, longest)
    return most, likely


def _cut_to(dimensions: int | None, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Some servers ignore `dimensions`. A vector that is cut here keeps its length, which is usually 1."""
    if dimensions is None or dimensions == rows.shape[1]:
        return rows
    if dimensions > rows.shape[1]:
        raise UpstreamError("its vectors have fewer dimensions than were asked for")
    cut, tiny = rows[:, :dimensions], np.finfo(np.float32).tiny
    scale = np.linalg.norm(rows, axis=1) / np.maximum(np.linalg.norm(cut, axis=1), tiny)
    return np.asarray(cut * scale[:, None], "<f4")
