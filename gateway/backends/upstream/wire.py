"""The parts of an upstream's answers that we read."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from saltgate.engine.messages import Candidate, TokenLogprobs
from saltgate.engine.sampling_params import LARGEST_COUNT

T = TypeVar("T")

_Count = Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]
_UNKNOWN_TOKEN_ID = -1
_IMPOSSIBLE = -9999.0  # as OpenAI writes a log probability of minus infinity


class UpstreamError(Exception):
    """A useless answer. The text is ours and can be logged, whereas an upstream's may quote the prompt."""


class PromptDetails(Struct):
    cached_tokens: _Count | None = None


class ReportedUsage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class ChatLogprob(Struct):
    token: str
    logprob: float | None
    raw: list[Annotated[int, Meta(ge=0, le=255)]] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: "list[ChatLogprob] | None" = None

    def candidate(self) -> Candidate:
        return _candidate(self.token if self.raw is None else bytes(self.raw), self.logprob)


class Logprobs(Struct):
    """The log probabilities of a choice. Chat has `content`, and Completions the other fields."""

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


class ChunkFunction(Struct):
    name: str | None = None
    arguments: str | None = None


class ChunkToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: ChunkFunction | None = None


class ChunkContent(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChunkToolCall] | None = None


class ChunkChoice(Struct):
    index: int = 0
    delta: ChunkContent | None = None
    message: ChunkContent | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # the stop string, as vLLM names it
    matched_stop: Any = None  # and as SGLang does


class Chunk(Struct):
    """An event of a stream, or the whole answer of a server that does not stream."""

    choices: list[ChunkChoice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


class ListedModel(Struct):
    id: str
    max_model_len: Annotated[int, Meta(ge=1)] | None = None


class ModelList(Struct):
    data: list[ListedModel]


_chunk = msgspec.json.Decoder(Chunk)
_models = msgspec.json.Decoder(ModelList)
_chunks = msgspec.json.Decoder(list[Chunk])


def read_chunks(events: list[bytes]) -> list[Chunk]:
    """Decodes the data of several events in one go. Those that hold no JSON object are skipped."""
    return _decode(_chunks, b"[%s]" % b",".join([data for data in events if data.startswith(b"{")]))


def read_whole(body: bytes) -> Chunk:
    return _decode(_chunk, body)


def read_models(body: bytes) -> list[ListedModel] | None:
    """The models that an answer to `/models` lists, or `None` if it is no such list."""
    try:
        return _decode(_models, body).data
    except UpstreamError:
        return None


def _decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise UpstreamError("its answer is not in OpenAI's format") from None


def error_message(body: bytes) -> str | None:
    """The message of an error answer. vLLM nests it under "error", and SGLang does not."""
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
