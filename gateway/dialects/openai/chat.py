from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from engine.messages import Candidate, Delta, TokenLogprobs
from engine.sampling.params import MAX_TOP_LOGPROBS
from engine.text.template import Message
from gateway.backends.interface import Conversation
from gateway.dialects.openai.fields import GenerationFields
from gateway.dialects.openai.response import Json, token_text
from gateway.errors import invalid, unsupported
from gateway.inference.request import InferenceRequest

MAX_MESSAGES = 10_000


class ContentPart(Struct, frozen=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None


class ChatMessage(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None
    cache_control: Any = None


class ChatCall(GenerationFields, frozen=True, kw_only=True):
    """A body of `/v1/chat/completions`, and the shape of its answer."""

    response_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    def to_request(self) -> InferenceRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        messages = [_message(message, f"messages[{index}]") for index, message in enumerate(self.messages)]
        return InferenceRequest(
            route="/v1/chat/completions",
            model=self.model,
            prompts=[Conversation(messages)],
            sampling=self.sampling(logprobs=self.top_logprobs if self.logprobs else None),
            cache_salt=self.cache_salt,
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

    def _choice(self, part: Delta, **content: Json) -> Json:
        logprobs = {"content": [_logprobs(token) for token in part.logprobs], "refusal": None}
        return {
            "index": part.choice,
            **content,
            "logprobs": logprobs if self.logprobs else None,
            "finish_reason": part.finish_reason,
        }


def _message(message: ChatMessage, path: str) -> Message:
    if message.role in ("tool", "function"):
        raise unsupported(f"{path}.role", f"The role {message.role!r} at '{path}.role'")
    _refuse_any(message, path, "tool_calls", "function_call", "audio", "cache_control")
    if message.content is None and message.role != "assistant":
        raise invalid(f"{path}.content", f"'{path}.content' is required.")
    parts = (
        message.content if isinstance(message.content, list) else [ContentPart(text=message.content or "")]
    )
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(_text(part, f"{path}.content[{index}]") for index, part in enumerate(parts)),
        **({"name": message.name} if message.name else {}),
    }


def _text(part: ContentPart, path: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(f"{path}.type", f"Content of type {part.type[:50]!r} at '{path}.type'")
    _refuse_any(part, path, "cache_control", "prompt_cache_breakpoint")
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
