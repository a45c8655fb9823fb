from typing import Annotated

import msgspec
from msgspec import Meta

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.fields import TokenLimit
from saltgate.gateway.dialects.retrieval.fields import EncoderCall, envelope
from saltgate.gateway.encoding import MAX_INPUTS, rows_of
from saltgate.gateway.errors import invalid
from saltgate.gateway.fairness.requester import in_thread_if_large
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Prompt


class RerankCall(EncoderCall, frozen=True, kw_only=True):
    """A body of `/v1/rerank`, and the shape of its answer. A `top_n` of 0 is all documents."""

    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Json], Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = False
    max_tokens_per_doc: TokenLimit | None = None

    def to_request(self) -> InferenceRequest:
        texts: list[Prompt] = [_text_of(one, index) for index, one in enumerate(self.documents)]
        return self._request(
            "/v1/rerank", texts, query=self.query, most_document_tokens=self.max_tokens_per_doc
        )

    def _wishes_to_truncate(self) -> Json:
        return super()._wishes_to_truncate() | {"max_tokens_per_doc": self.max_tokens_per_doc}

    async def _answer(self, reply: Reply) -> bytes:
        [output], settled = await reply.collect()
        scores = rows_of(output.values, len(self.documents))[:, 0].tolist()
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self.top_n or None]
        body = {"results": [self._result(index, scores[index]) for index in best]} | envelope(reply, settled)
        body["meta"] = {"billed_units": {"input_tokens": settled.record.tokens.prompt}}  # Cohere's usage
        if self.return_documents:
            return await in_thread_if_large(msgspec.json.encode, body)
        return msgspec.json.encode(body)

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.return_documents:
            document = self.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result


def _text_of(document: str | Json, index: int) -> str:
    match document:
        case str(text) | {"text": str(text)} if isinstance(document, str) or "image" not in document:
            return text
    param = f"documents[{index}]"
    raise invalid(param, f"'{param}' must be a text, or an object with a 'text' and no 'image'.")
