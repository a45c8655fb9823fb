from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct

from engine.messages import Candidate, Delta, TokenLogprobs
from engine.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from engine.text.places import Place
from engine.text.template import Message
from gateway.backends.interface import CacheMarker, Conversation
from gateway.dialects.openai.caching import (
    PREWARM_PARAM,
    CacheControl,
    Markable,
    PromptCacheBreakpoint,
    PromptCacheOptions,
    markers_at,
)
from gateway.dialects.openai.fields import GenerationFields
from gateway.dialects.openai.response import Json, token_text
from gateway.errors import invalid, unsupported
from gateway.inference.request import InferenceRequest

MAX_MESSAGES = 10_000

_BETWEEN_PARTS = "\n"
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")


class ContentPart(Markable, frozen=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Markable, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class ChatCall(GenerationFields, frozen=True, kw_only=True):
    """A body of `/v1/chat/completions`, and the shape of its answer."""

    response_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        """Only a prewarm may ask for no tokens."""
        if isinstance(options := body.get("prompt_cache_options"), dict) and options.get("prewarm") is True:
            body = {**body, **{name: None for name in _TOKEN_LIMITS if body.get(name) == 0}}
        return super().parse(body)

    def to_request(self) -> InferenceRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        sampling = self.sampling(logprobs=self.top_logprobs if self.logprobs else None)
        if self.prompt_cache_options.prewarm:
            if self.n > 1 or self.min_tokens:
                raise invalid(
                    PREWARM_PARAM, f"'{PREWARM_PARAM}' generates nothing, so it takes no 'n' or 'min_tokens'."
                )
            sampling = SamplingParams(max_tokens=1)
        return InferenceRequest(
            route="/v1/chat/completions",
            model=self.model,
            prompts=[self._conversation()],
            sampling=sampling,
            caching=self.prompt_cache_options.neutral(self.cache_salt, self.prompt_cache_key),
        )

    def opening_choice(self, index: int) -> Json | None:
        return {
            "index": index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }

    def streamed_choice(self, delta: Delta) -> Json:
        return self._choice(delta, delta={"content": delta.text} if delta.text else {})

    def whole_choice(self, whole: Delta) -> Json:
        return self._choice(whole, message={"role": "assistant", "content": whole.text, "refusal": None})

    def _conversation(self) -> Conversation:
        """A marker on a part stands at its end, and so does one on a message, or on the whole request."""
        messages: list[Message] = []
        markers: list[CacheMarker] = []
        options = self.prompt_cache_options
        for index, message in enumerate(self.messages):
            path, texts, length = f"messages[{index}]", [], -len(_BETWEEN_PARTS)
            for number, part in enumerate(_parts(message, path)):
                texts.append(_text(part, f"{path}.content[{number}]"))
                length += len(_BETWEEN_PARTS) + len(texts[-1])
                markers += part.markers(Place(index, length), f"{path}.content[{number}]", options)
            messages.append(_message(message, _BETWEEN_PARTS.join(texts)))
            markers += message.markers(_end_of(messages), path, options)
        markers += markers_at(
            _end_of(messages), "", options, self.prompt_cache_breakpoint, self.cache_control
        )
        return Conversation(messages, options.completed(markers))

    def _choice(self, part: Delta, **content: Json) -> Json:
        logprobs = {"content": [_logprobs(token) for token in part.logprobs], "refusal": None}
        return {
            "index": part.choice,
            **content,
            "logprobs": logprobs if self.logprobs else None,
            "finish_reason": part.finish_reason,
        }


def _end_of(messages: list[Message]) -> Place:
    return Place(len(messages) - 1, len(messages[-1]["content"]))


def _parts(message: ChatMessage, path: str) -> list[ContentPart]:
    if message.role in ("tool", "function"):
        raise unsupported(f"{path}.role", f"The role {message.role!r} at '{path}.role'")
    _refuse_any(message, path, "tool_calls", "function_call", "audio")
    if message.content is None and message.role != "assistant":
        raise invalid(f"{path}.content", f"'{path}.content' is required.")
    return message.content if isinstance(message.content, list) else [ContentPart(text=message.content or "")]


def _message(message: ChatMessage, content: str) -> Message:
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        **({"name": message.name} if message.name else {}),
    }


def _text(part: ContentPart, path: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(f"{path}.type", f"Content of type {part.type[:50]!r} at '{path}.type'")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(f"{path}.{part.type}", f"'{path}.{part.type}' is required.")
    return text


def _refuse_any(item: Struct, path: str, *names: str) -> None:
    for name in names:
        if getattr(item, name):
            raise unsupported(f"{path}.{name}")


def _logprobs(token: TokenLogprobs) -> Json:
    return {**_candidate(token.chosen), "top_logprobs": [_candidate(other) for other in token.top]}


def _candidate(candidate: Candidate) -> Json:
    return {"token": token_text(candidate), "bytes": list(candidate.raw), "logprob": candidate.logprob}
