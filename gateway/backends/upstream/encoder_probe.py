"""Finds out whether an upstream's model embeds or reranks, which few lists of models say."""

import asyncio
import re
from collections.abc import Sequence
from typing import NamedTuple

from saltgate.engine.messages import ModelKind
from saltgate.gateway.backends.interface import SAMPLE_TEXT
from saltgate.gateway.backends.upstream.client import UpstreamClient
from saltgate.gateway.backends.upstream.encoder_call import EmbeddingForm, EncoderCall
from saltgate.gateway.backends.upstream.listing import PROBE_HEADERS
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.encoding import EncoderInputs, Encoding

_ANSWER_SECONDS = 120
_REFUSING_STATUSES = (400, 403, 404, 405, 422, 501)  # OpenAI's is 403
_CANNOT_GENERATE = re.compile("logits|embedding")  # llama.cpp's words, which come with a 500
_RERANKER = re.compile("rerank|cross-encoder|ms-marco", re.IGNORECASE)
_EMBEDDER = re.compile(r"embed|minilm|\b(emb|bge|gte|e5)\b", re.IGNORECASE)


class FoundEncoder(NamedTuple):
    kind: ModelKind
    form: EmbeddingForm
    sample: bytes


def kind_by_name(model: str) -> ModelKind | None:
    """The kind to try first. Some servers would also generate from a decoder that is meant to embed."""
    return "reranking" if _RERANKER.search(model) else "embedding" if _EMBEDDER.search(model) else None


def lacks_the_route(error: Exception) -> bool:
    """Whether a probe was refused for its kind of request, and did not merely fail."""
    return isinstance(error, RefusalError) and (
        error.status in _REFUSING_STATUSES or (error.status == 500 and error.mentions(_CANNOT_GENERATE))
    )


def kinds_to_try(profile: ServerProfile, likely: ModelKind | None) -> list[ModelKind]:
    """vLLM also reranks with an embedding model, and llama.cpp also makes vectors with a reranker."""
    reranks_first = likely == "reranking" or profile.kind.name == "llama.cpp"
    return ["reranking", "embedding"] if reranks_first else ["embedding", "reranking"]


async def find_encoder(
    client: UpstreamClient, profile: ServerProfile, kinds: Sequence[ModelKind]
) -> FoundEncoder:
    """The first of `kinds` that it serves. Raises the first refusal if it serves none, or any failure."""
    forms: list[EmbeddingForm] = ["ollama", "float"] if profile.kind.name == "ollama" else ["base64", "float"]
    refusals = []
    for kind in kinds:
        for form in forms if kind == "embedding" else forms[-1:]:
            try:
                return FoundEncoder(kind, form, await sample_of(client, profile, kind, form))
            except UpstreamError as error:
                if isinstance(error, RefusalError) and not lacks_the_route(error):
                    raise
                refusals.append(error)
    raise refusals[0]


async def sample_of(
    client: UpstreamClient, profile: ServerProfile, kind: ModelKind, form: EmbeddingForm
) -> bytes:
    """The embedding of `SAMPLE_TEXT`, or nothing from a reranker that has scored it."""
    asked = EncoderInputs(Encoding(query=None if kind == "embedding" else "Salt"), [SAMPLE_TEXT])
    async with asyncio.timeout(_ANSWER_SECONDS):
        answer = await EncoderCall(profile, form, asked, {}).answer(client, PROBE_HEADERS)
    return answer.rows.tobytes() if kind == "embedding" else b""
