from base64 import b64encode
from functools import cached_property, partial
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

from saltgate.engine.sampling_params import LARGEST_COUNT
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.retrieval.fields import EncoderCall, envelope
from saltgate.gateway.encoding import MAX_INPUTS, rows_of
from saltgate.gateway.errors import invalid
from saltgate.gateway.fairness.requester import in_thread_for_size
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Prompt

_TokenIds = list[Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]]
_TIMES_LONGER_AS_FLOATS = 5


def inputs_in(given: object) -> list[Any]:
    """The entries of an `input`, of which a list of token ids is only one."""
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    return cast(list[Any], given) if is_several else [given]


class EmbeddingCall(EncoderCall, frozen=True, kw_only=True):
    """A body of `/v1/embeddings`, and the shape of its answer."""

    input: str | list[Any]
    dimensions: Annotated[int, Meta(ge=1, le=LARGEST_COUNT)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    trust_token_ids: bool = False

    def to_request(self) -> InferenceRequest:
        return self._request(
            "/v1/embeddings", self._inputs, dimensions=self.dimensions, trusts_token_ids=self.trust_token_ids
        )

    @cached_property
    def _inputs(self) -> list[Prompt]:
        given = inputs_in(self.input)
        if len(given) > MAX_INPUTS:
            raise invalid("input", f"'input' may have {MAX_INPUTS} entries, and has {len(given)}.")
        try:
            inputs: list[Prompt] = msgspec.convert(
                given, list[str] if isinstance(given[0], str) else list[_TokenIds]
            )
        except msgspec.ValidationError:
            message = "'input' must be a text, a list of token ids, or a list of the one or the other."
            raise invalid("input", message) from None
        if not all(inputs):
            index = next(index for index, one in enumerate(inputs) if not one)
            raise invalid(
                "input", f"'input[{index}]' is empty." if given is self.input else "'input' is empty."
            )
        return inputs

    async def _answer(self, reply: Reply) -> bytes:
        [output], settled = await reply.collect()
        size = len(output.values) * (_TIMES_LONGER_AS_FLOATS if self.encoding_format == "float" else 1)
        return await in_thread_for_size(size, partial(self._encoded, output.values, envelope(reply, settled)))

    def _encoded(self, values: bytes, rest: Json) -> bytes:
        """Each vector is encoded by itself, so that no one call holds the interpreter's lock for long."""
        vectors = (
            b'"%s"' % b64encode(row.data)
            if self.encoding_format == "base64"
            else msgspec.json.encode(row.tolist())
            for row in rows_of(values, len(self._inputs))
        )
        data = [
            {"object": "embedding", "index": index, "embedding": msgspec.Raw(vector)}
            for index, vector in enumerate(vectors)
        ]
        return msgspec.json.encode({"object": "list", "data": data} | rest)
