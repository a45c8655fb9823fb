"""Embedding and reranking models as a library, in the caller's process."""

import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.checkpoints.modules import ModelKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import InvalidRequestError, ModelError
from saltgate.engine.fit.check import check_fit
from saltgate.engine.messages import Encode, Encoded, Failed
from saltgate.engine.plans import config_for, locate, plan_of
from saltgate.engine.pooling.core import Rows
from saltgate.engine.pooling.loader import load_pooling_engine
from saltgate.engine.pooling.tokenizer import InputTokenizer

_METHODS = {"embedding": "embed", "reranking": "score"}


class Encoder:
    """A loaded embedding or reranking model, for one thread at a time.

    `model` is a hub id or a folder. `settings` are those of `saltgate serve` that apply to such a model, with
    underscores: `Encoder(model, quantization="none", dtype="float32")`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = EngineConfig(model=os.fspath(model), **settings)
        config = config_for(plan_of(_pooling(locate(config.model, weights=False))), config, settings)
        check_fit(config)
        checkpoint = locate(config.model)
        self._tokenizer = InputTokenizer(checkpoint)
        self._core = load_pooling_engine(config, checkpoint, self._tokenizer)

    @property
    def kind(self) -> ModelKind:
        return self._core.info.kind

    @property
    def description(self) -> str:
        """The device, weight format, kernels and sizes that were chosen."""
        return self._core.info.description

    def embed(
        self,
        inputs: Sequence[str] | Sequence[list[int]],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Rows:
        """A row for each text, or for each list of token ids. One that is too long is cut only if asked."""
        self._require("embedding")
        limit = self._core.info.max_model_len
        if _is_list_of(inputs, str):
            ids = self._tokenizer.texts(cast(Sequence[str], inputs), limit, truncate=truncate, param="inputs")
        elif _is_list_of(inputs, list):
            given = cast(Sequence[list[int]], inputs)
            ids = self._tokenizer.token_ids(given, limit, truncate=truncate, param="inputs")
        else:
            raise TypeError("embed() takes a list of texts, or a list of lists of token ids")
        return self._run(Encode("", ids, dimensions=dimensions))

    def score(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> Rows:
        """How relevant each document is to the query, in the documents' order."""
        self._require("reranking")
        if not (isinstance(query, str) and _is_list_of(documents, str)):
            raise TypeError("score() takes a text and a list of texts")
        pairs = self._tokenizer.pairs(query, documents, self._core.info.max_model_len, truncate=truncate)
        return self._run(Encode("", *pairs))[:, 0]

    def _require(self, kind: ModelKind) -> None:
        if self.kind != kind:
            message = f"This model is for {self.kind}; call {_METHODS[self.kind]}()."
            raise InvalidRequestError(message, param="model")

    def _run(self, request: Encode) -> Rows:
        values = bytearray()
        if request.inputs:
            self._core.add(request)
        try:
            while self._core.request_count:
                for event in self._core.step():
                    if isinstance(event, Failed):
                        raise ModelError(event.message)
                    if isinstance(event, Encoded):
                        values += event.values
        finally:
            self._core.abort(request.request_id)
        return np.frombuffer(values, np.dtype("<f4")).reshape(
            -1, request.dimensions or self._core.info.dimensions
        )


def _pooling(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.kind == "generation":
        raise ModelError(f"{checkpoint.name} is a model that generates text; open it with LLM")
    return checkpoint


def _is_list_of(given: Sequence[object], kind: type) -> bool:
    return not isinstance(given, str) and all(isinstance(one, kind) for one in given)
