"""What an encoder is asked for, in no dialect: an embedding of each input, or its score against a query."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from saltgate.engine.messages import ModelKind
from saltgate.gateway.errors import ApiError, invalid

MAX_INPUTS = 2048
MAX_TOKENS = 2**20
"""Of all of a request's inputs. A query counts once for each document."""

Input = str | list[int]

_USES: dict[ModelKind, str] = {
    "generation": "generates text, at /v1/chat/completions, /v1/responses or /v1/messages",
    "embedding": "makes embeddings, at /v1/embeddings",
    "reranking": "reranks documents, at /v1/rerank",
}


class Encoding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """With a `query` the inputs are documents to score, and without one they are to be embedded.

    `truncation` is the field that asks for long inputs to be cut: to `most_tokens` or the model's context,
    and a document by itself to `most_document_tokens`. With `trusts_token_ids`, the caller vouches that
    its ids are the model's own.
    """

    query: str | None = None
    dimensions: int | None = None
    truncation: str | None = None
    most_tokens: int | None = None
    most_document_tokens: int | None = None
    trusts_token_ids: bool = False

    @property
    def kind(self) -> ModelKind:
        return "embedding" if self.query is None else "reranking"

    @property
    def param(self) -> str:
        """The field that has the inputs."""
        return "input" if self.query is None else "documents"


class EncoderInputs(Struct, frozen=True):
    """All of a request's inputs as one backend wants them. For `second_starts`, see `Encode`."""

    encoding: Encoding
    inputs: Sequence[Input]
    second_starts: list[int] = []


def rows_of(values: bytes, count: int) -> NDArray[np.float32]:
    """An encoder's output, with a row for each of `count` inputs."""
    return np.frombuffer(values, "<f4").reshape(count, -1)


def check_kind(model: str, kind: ModelKind | None, wanted: ModelKind) -> None:
    """Refuses a request at the wrong route for its model, if the model's kind is known."""
    if kind and kind != wanted:
        raise wrong_route(f"The model {model!r}", kind)


def wrong_route(subject: str, kind: ModelKind) -> ApiError:
    message = f"{subject} is not served at this route. It {_USES[kind]}."
    return ApiError(400, "wrong_route", message, param="model")


def check_dimensions(encoding: Encoding, most: int | None) -> None:
    if most and (encoding.dimensions or 0) > most:
        raise invalid("dimensions", f"'dimensions' may be at most {most} for this model.")


def check_token_ids(inputs: Sequence[Input], encoding: Encoding, before: list[int], after: list[int]) -> None:
    """Refuses ids that may be another tokenizer's, which would give wrong vectors and no error.

    The model's own are known by the special tokens that it puts `before` and `after` a text, if it has any.
    """
    if encoding.trusts_token_ids:
        return
    for index, ids in enumerate(inputs):
        if isinstance(ids, str):
            continue
        is_framed = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        if not (is_framed and (before or after)):
            doubt = (
                f"lacks this model's special tokens ({before} first and {after} last), so its ids may be"
                if before or after
                else "has token ids, and there is no telling here whether they are"
            )
            message = (
                f"'input[{index}]' {doubt} another tokenizer's. Send text: LangChain's OpenAIEmbeddings does "
                "with check_embedding_ctx_length=False. If they are the model's own, set 'trust_token_ids'."
            )
            raise ApiError(400, "foreign_token_ids", message, param="input")
