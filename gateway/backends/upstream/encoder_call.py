"""One request for embeddings or scores at an upstream."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from saltgate.engine.text.chat import Json
from saltgate.gateway.backends.upstream.client import UpstreamClient, hang_up, whole_body
from saltgate.gateway.backends.upstream.encoder_wire import EncoderAnswer, read_answer
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.encoding import EncoderInputs, Encoding
from saltgate.gateway.fairness.requester import in_thread_for_size, in_thread_if_large

EmbeddingForm = Literal["ollama", "base64", "float"]
"""Ollama's own route is used because its `/v1/embeddings` cuts a long input short and says nothing."""

_MOST_BYTES_A_RESULT = 2**19  # 16,384 numbers, each on a line of its own
_TO_THE_CONTEXT = -1
_TRUNCATING_SERVERS = "vllm", "saltgate"
_LONGER_THAN_A_BATCH = re.compile("too large to process")  # llama.cpp's words, which come with a 500


def as_passed_on(encoding: Encoding, profile: ServerProfile) -> Encoding:
    """The encoding without the limits on tokens that this kind of server has no field for."""
    if profile.kind.name in _TRUNCATING_SERVERS:
        return encoding
    of_a_document = encoding.most_document_tokens if profile.kind.name == "other" else None
    return replace(encoding, most_tokens=None, most_document_tokens=of_a_document)


class EncoderCall(NamedTuple):
    profile: ServerProfile
    form: EmbeddingForm
    asked: EncoderInputs
    passed_fields: Json

    @property
    def truncates_as_asked(self) -> bool:
        encoding = self.asked.encoding
        if self.profile.kind.name in _TRUNCATING_SERVERS:
            return True
        if self._is_for_ollama:
            return not encoding.most_tokens
        return encoding.truncation == "max_tokens_per_doc" and self.profile.kind.name == "other"

    async def answer(self, client: UpstreamClient, headers: Mapping[str, str]) -> EncoderAnswer:
        """Raises one of `EXCHANGE_ERRORS`."""
        encoding, count = self.asked.encoding, len(self.asked.inputs)
        path = "/api/embed" if self._is_for_ollama else "/embeddings" if encoding.query is None else "/rerank"
        body = await in_thread_if_large(msgspec.json.encode, self._body(encoding))
        response = await client.send(path, headers, body)
        try:
            # A reranker may send the documents back, with each character escaped.
            data = await whole_body(response, count * _MOST_BYTES_A_RESULT + 6 * len(body))
        finally:
            hang_up(response)
        if response.status != 200:
            refusal = RefusalError.of_answer(response.status, data, response.headers)
            if refusal.mentions(_LONGER_THAN_A_BATCH):
                raise RefusalError(400, "The input is too long.")
            raise refusal
        return await in_thread_for_size(len(data), partial(read_answer, data, encoding.kind, count))

    @property
    def _is_for_ollama(self) -> bool:
        return self.form == "ollama" and self.asked.encoding.query is None

    def _body(self, encoding: Encoding) -> Json:
        inputs, server = self.asked.inputs, self.profile.kind.name
        own: Json = {"model": self.profile.config.model}
        if encoding.query is None:
            own |= {"input": inputs, "dimensions": encoding.dimensions}
            own["encoding_format"] = "base64" if self.form == "base64" else None
        else:
            own |= {"query": encoding.query, "documents": inputs, "top_n": len(inputs)}
            own["max_tokens_per_doc"] = as_passed_on(encoding, self.profile).most_document_tokens
        if self._is_for_ollama:
            own["truncate"] = bool(encoding.truncation)
        elif encoding.truncation and server in _TRUNCATING_SERVERS:
            own["truncate_prompt_tokens"] = encoding.most_tokens or _TO_THE_CONTEXT
        if server == "saltgate" and encoding.trusts_token_ids:
            own["trust_token_ids"] = True
        return self.passed_fields | {name: value for name, value in own.items() if value is not None}
