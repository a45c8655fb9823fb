"""The parts of an upstream's answers that we read."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from engine.messages import Candidate, TokenLogprobs
from engine.sampling.params import LARGEST_COUNT
from gateway.backends.upstream.client import ExchangeError

T = TypeVar("T")

_DATA = re.compile(rb"^data: *(\{.*)", re.MULTILINE)
_DONE = re.compile(rb"^data: *\[DONE]", re.MULTILINE)
_Count = Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]
_UNKNOWN_TOKEN_ID = -1
_IMPOSSIBLE = -9999.0  # as OpenAI writes a log probability of minus infinity


class PromptDetails(Struct):
    cached_tokens: _Count | None = None


class Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: PromptDetails | None = None

    def __bool__(self) -> bool:
        """Some servers fill it with zeros or nulls until they know."""
        return bool(self.prompt_tokens or self.completion_tokens)


class ChatLogprob(Struct):
    token: str
    logprob: float | None
    raw: list[Annotated[int, Meta(ge=0, le=255)]] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: "list[ChatLogprob] | None" = None

    def candidate(self) -> Candidate:
        return _candidate(self.token if self.raw is None else bytes(self.raw), self.logprob)


class Logprobs(Struct):
    """Chat has `content`, and Completions the rest."""

    content: list[ChatLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    text_offset: list[int] | None = None

    def by_token(self) -> list[TokenLogprobs]:
        if self.tokens is None:
            return [
                TokenLogprobs(one.candidate(), [top.candidate() for top in one.top_logprobs or ()], 0)
                for one in self.content or ()
            ]
        tops = self.top_logprobs or [None] * len(self.tokens)
        offsets = self.text_offset or [0] * len(self.tokens)
        return [
            TokenLogprobs(
                _candidate(token, logprob), [_candidate(*one) for one in (top or {}).items()], offset
            )
            for token, logprob, top, offset in zip(
                self.tokens, self.token_logprobs or (), tops, offsets, strict=False
            )
        ]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Content(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct):
    index: int = 0
    delta: Content | None = None
    message: Content | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # the stop string, as vLLM names it
    matched_stop: Any = None  # and as SGLang does


class Chunk(Struct):
    """An event of a stream, or the whole answer of a server that does not stream."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(Struct):
    id: str
    max_model_len: Annotated[int, Meta(ge=1)] | None = None


class Models(Struct):
    data: list[Model]


_chunk = msgspec.json.Decoder(Chunk)
_chunks = msgspec.json.Decoder(list[Chunk])


def read_events(lines: bytes) -> list[Chunk]:
    """Whole lines of a stream, decoded in one go."""
    return _decode(_chunks, b"[%s]" % b",".join(_DATA.findall(lines)))


def says_done(lines: bytes) -> bool:
    return b"[DONE]" in lines and bool(_DONE.search(lines))


def read_whole(body: bytes) -> Chunk:
    return _decode(_chunk, body)


def _decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise ExchangeError("its answer is not in OpenAI's format") from None


def error_message(body: bytes) -> str | None:
    """vLLM nests it under "error", and SGLang does not."""
    try:
        document = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    match document:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return message[:1000]
    return None


def _candidate(token: str | bytes, logprob: float | None) -> Candidate:
    raw = token.encode() if isinstance(token, str) else token
    return Candidate(_UNKNOWN_TOKEN_ID, raw, _IMPOSSIBLE if logprob is None else logprob)
