"""An upstream's embeddings and scores, in each form that servers give them."""

import binascii
from base64 import b64decode
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from numpy.typing import NDArray

from saltgate.engine.messages import ModelKind
from saltgate.engine.sampling_params import LARGEST_COUNT
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.wire import ReportedUsage, UpstreamError, printable


class _Result(Struct):
    index: int | None = None
    embedding: list[float] | str | None = None
    relevance_score: float | None = None


class _CohereUsage(Struct):
    tokens: ReportedUsage | None = None
    billed_units: ReportedUsage | None = None


class _Answer(Struct):
    """Results are decoded one by one, so that no one call holds the interpreter's lock for long."""

    data: list[Raw] | None = None
    results: list[Raw] | None = None
    embeddings: list[Raw] | None = None  # Ollama's, which are bare vectors
    usage: ReportedUsage | None = None
    meta: _CohereUsage | None = None
    prompt_eval_count: Annotated[int, Meta(ge=0, le=LARGEST_COUNT)] | None = None
    id: Any = None
    error: Any = None

    @property
    def tokens(self) -> int:
        usage = self.usage or (self.meta and (self.meta.tokens or self.meta.billed_units))
        return (usage and (usage.counts().prompt or usage.total_tokens)) or self.prompt_eval_count or 0


class EncoderAnswer(NamedTuple):
    """`rows` are in the inputs' order. `tokens` is 0 if the server does not tell."""

    rows: NDArray[np.float32]
    tokens: int
    upstream_id: str | None


_answer = msgspec.json.Decoder(_Answer, strict=False)
_result = msgspec.json.Decoder(_Result)
_vector = msgspec.json.Decoder(list[float])


def read_answer(body: bytes, kind: ModelKind, count: int) -> EncoderAnswer:
    """Raises `UpstreamError` unless each of `count` inputs has one result, and all are finite and alike."""
    try:
        answer = _answer.decode(body)
        if answer.error:
            raise RefusalError.of_event(answer.error)
        results = [_Result(embedding=_vector.decode(one)) for one in answer.embeddings or ()]
        rows = [
            (place if one.index is None else one.index, _row_of(one, kind))
            for place, one in enumerate(results or map(_result.decode, answer.results or answer.data or ()))
        ]
    except (msgspec.DecodeError, RecursionError, binascii.Error, ValueError):
        raise UpstreamError(f"its answer is in no known format for {kind}") from None
    rows.sort(key=lambda pair: pair[0])
    if [index for index, _ in rows] != list(range(count)):
        raise UpstreamError("its answer does not have one result for each input")
    if len({len(row) for _, row in rows}) > 1 or not all(
        len(row) and np.isfinite(row).all() for _, row in rows
    ):
        raise UpstreamError("its results are empty, not finite, or of different lengths")
    upstream_id = printable(answer.id) if isinstance(answer.id, str) else None
    return EncoderAnswer(np.stack([row for _, row in rows]), answer.tokens, upstream_id)


def _row_of(result: _Result, kind: ModelKind) -> NDArray[np.float32]:
    if kind == "reranking":
        return np.array([] if result.relevance_score is None else [result.relevance_score], "<f4")
    if isinstance(result.embedding, str):
        return np.frombuffer(b64decode(result.embedding), "<f4")
    return np.array(result.embedding or [], "<f4")
