"""What the bodies and the answers of embeddings and of reranking have in common."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from saltgate.engine.sampling_params import LARGEST_COUNT
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.fields import AttributedBody
from saltgate.gateway.dialects.openai.errors import headers_for
from saltgate.gateway.dialects.shared import JSON, saltgate_object
from saltgate.gateway.dialects.tiers import WANTED_TIERS, TierName, openai_name
from saltgate.gateway.encoding import Encoding
from saltgate.gateway.errors import conflicting, invalid
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.reply import Reply, Settled
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Prompt

_TO_THE_CONTEXT = -1


class EncoderCall(AttributedBody, frozen=True, kw_only=True):
    """Truncation has vLLM's name, Jina's and Cohere's, and Voyage's."""

    IS_FOR_AN_ENCODER: ClassVar[bool] = True

    model: str
    service_tier: TierName = "auto"
    truncate_prompt_tokens: Annotated[int, Meta(ge=_TO_THE_CONTEXT, le=LARGEST_COUNT)] | None = None
    truncate: bool | Literal["END", "NONE"] | None = None
    truncation: bool | None = None

    def to_request(self) -> InferenceRequest:
        raise NotImplementedError

    def respond(self, reply: Reply) -> ReplyResponse:
        return ReplyResponse(reply, self._answer(reply), JSON, headers_for(reply.id, reply.rates))

    async def _answer(self, reply: Reply) -> bytes:
        raise NotImplementedError

    def _request(self, route: str, inputs: list[Prompt], **own: Any) -> InferenceRequest:
        most = None if self.truncate_prompt_tokens == _TO_THE_CONTEXT else self.truncate_prompt_tokens
        return InferenceRequest(
            route=route,
            model=self.model,
            prompts=inputs,
            encoding=Encoding(truncation=self._truncating_field(), most_tokens=most, **own),
            tier=WANTED_TIERS[self.service_tier],
            attribution=self.attribution(),
            omissions=self.omissions,
        )

    def _truncating_field(self) -> str | None:
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "'truncate_prompt_tokens' must be at least 1, or -1.")
        wishes = self._wishes_to_truncate()
        asking = next((name for name, wish in wishes.items() if wish not in (None, False, "NONE")), None)
        refusing = next((name for name, wish in wishes.items() if wish in (False, "NONE")), None)
        if asking and refusing:
            raise conflicting(asking, refusing)
        return asking

    def _wishes_to_truncate(self) -> Json:
        return {name: getattr(self, name) for name in ("truncate_prompt_tokens", "truncate", "truncation")}


def envelope(reply: Reply, settled: Settled) -> Json:
    tokens = settled.record.tokens.prompt
    return {
        "id": reply.id,
        "model": reply.model,
        "service_tier": openai_name(reply.tier),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "saltgate": saltgate_object(settled),
    }
