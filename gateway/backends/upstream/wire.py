"""The parts of an upstream's answers that we read."""

import codecs
from operator import methodcaller
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from saltgate.engine.messages import Candidate, TokenLogprobs
from saltgate.engine.sampling_params import LARGEST_COUNT
from saltgate.gateway import sse

T = TypeVar("T")

_Count = Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]
_UNKNOWN_TOKEN_ID = -1
_IS_AN_OBJECT = methodcaller("startswith", b"{")
_IMPOSSIBLE = -9999.0  # as OpenAI writes a log probability of minus infinity


class UpstreamError(Exception):
    """A useless answer. The text is ours and can be logged, whereas an upstream's may quote the prompt."""


class Counts(Struct, frozen=True):
    """The tokens that a report tells of, whatever its spelling.

    `output` includes the `reasoning`, and `shown` does not. `so_far` is the output of a running report.
    """

    prompt: int = 0
    cached: int = 0
    reasoning: int = 0
    output: int = 0
    shown: int = 0
    so_far: int = 0


class UsageDetails(Struct):
    cached_tokens: int | None = None  # some servers write -1 for unknown
    reasoning_tokens: _Count | None = None


class ReportedUsage(UsageDetails):
    """Usage in each spelling that servers have for it."""

    prompt_tokens: _Count | None = None
    input_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    output_tokens: _Count | None = None
    total_tokens: _Count | None = None
    prompt_tokens_details: UsageDetails | None = None
    prompt_token_details: UsageDetails | None = None
    input_tokens_details: UsageDetails | None = None
    completion_tokens_details: UsageDetails | None = None
    output_tokens_details: UsageDetails | None = None
    prompt_cache_hit_tokens: _Count | None = None
    num_cached_tokens: _Count | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None

    def counts(self) -> Counts:
        prompt, completion = self.prompt_tokens, self.completion_tokens or self.output_tokens or 0
        # Anthropic's spelling counts the cache beside the input, and so do some servers that mix the two.
        beside = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        if not prompt:
            prompt = (self.input_tokens or 0) + beside
        elif beside > prompt or prompt + beside + (self.completion_tokens or 0) == self.total_tokens:
            prompt += beside
        details = self.prompt_tokens_details or self.prompt_token_details or self.input_tokens_details
        flat = self.cached_tokens or self.prompt_cache_hit_tokens or self.num_cached_tokens
        cached = max((details and details.cached_tokens) or flat or self.cache_read_input_tokens or 0, 0)
        details = self.completion_tokens_details or self.output_tokens_details
        reasoning = (details and details.reasoning_tokens) or self.reasoning_tokens or 0
        # Some servers leave reasoning out of the completion. Then it is in the total, or is the larger.
        output = max(completion, self.total_tokens - prompt) if self.total_tokens and prompt else completion
        output += reasoning if reasoning > output else 0
        return Counts(
            prompt, cached, reasoning, output, completion - reasoning, self.completion_tokens or output
        )


class Timings(Struct):
    """llama.cpp's counts, which unlike its usage can come with every event."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0

    def counts(self) -> Counts:
        cached, computed, output = (
            max(count, 0) for count in (self.cache_n, self.prompt_n, self.predicted_n)
        )
        return Counts(cached + computed, cached, 0, output, output, output)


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

    def by_token(self) -> list[TokenLogprobs]:
        """Without their offsets in the text, which only some servers give."""
        if self.tokens is None:
            return [
                TokenLogprobs(one.candidate(), [top.candidate() for top in one.top_logprobs or ()], 0)
                for one in self.content or ()
            ]
        tops = self.top_logprobs or [None] * len(self.tokens)
        return [
            TokenLogprobs(
                Candidate(_UNKNOWN_TOKEN_ID, token.encode(), logprob),  # an echo's first has none
                [_candidate(*one) for one in (top or {}).items()],
                0,
            )
            for token, logprob, top in zip(self.tokens, self.token_logprobs or (), tops, strict=False)
        ]


class ChunkFunction(Struct):
    name: str | None = None
    arguments: Any = None  # text, but at some servers an object


class ChunkToolCall(Struct):
    index: int | None = None
    id: str | int | None = None
    function: ChunkFunction | None = None


class ContentPiece(Struct):
    """Content in a list, as Mistral's reasoning models send it."""

    text: str | None = None
    thinking: "str | list[ContentPiece] | None" = None


class ChunkContent(Struct):
    content: str | list[ContentPiece] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChunkToolCall] | None = None
    function_call: ChunkFunction | None = None


class ChunkChoice(Struct):
    index: int | None = None
    delta: ChunkContent | None = None
    message: ChunkContent | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # the stop string, as vLLM names it
    matched_stop: Any = None  # and as SGLang does
    usage: ReportedUsage | None = None  # Moonshot has it here


class GroqFields(Struct):
    usage: ReportedUsage | None = None
    error: Any = None


class Chunk(Struct):
    """An event of a stream, or the whole answer of a server that does not stream."""

    choices: list[ChunkChoice] | None = None
    usage: ReportedUsage | None = None
    id: Any = None
    timings: Timings | None = None
    x_groq: GroqFields | None = None
    error: Any = None
    # Some servers' errors have their fields at the top.
    message: Any = None
    code: Any = None

    @property
    def failure(self) -> Any:
        if self.message and not (self.choices or self.usage):
            return self.error or {"message": self.message, "code": self.code}
        return self.error or (self.x_groq and self.x_groq.error)


class _ServerDetails(Struct):
    n_ctx: int | None = None


class ListedModel(Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    context_length: int | None = None
    context_window: int | None = None
    meta: _ServerDetails | None = None
    canonical_slug: str | None = None
    lifecycle_status: str | None = None
    kind: Any = None  # Saltgate's

    @property
    def context(self) -> int | None:
        """llama.cpp's `context_length` is the trained one, of which it may serve far less."""
        stated = None if self.owned_by == "llamacpp" else self.context_length or self.context_window
        length = self.max_model_len or (self.meta and self.meta.n_ctx) or stated
        return length if length and length > 0 else None


class ModelList(Struct):
    data: list[ListedModel]


class _Properties(Struct):
    total_slots: Annotated[int, Meta(ge=1)]


_properties = msgspec.json.Decoder(_Properties)
_chunk = msgspec.json.Decoder(Chunk, strict=False)
_models = msgspec.json.Decoder(ModelList, strict=False)
_chunks = msgspec.json.Decoder(list[Chunk], strict=False)


class AnswerReader:
    """Splits an answer into chunks. Its first bytes show whether it is a stream, since its type may not."""

    def __init__(self) -> None:
        self.is_stream: bool | None = None
        self.is_done = False  # it has said so, or is one document
        self._events = sse.EventReader()
        self._unread = bytearray()

    def feed(self, piece: bytes, *, is_last: bool) -> list[Chunk]:
        if self.is_stream is None:
            if not (piece := piece.removeprefix(codecs.BOM_UTF8).lstrip()):
                return []
            self.is_stream = not piece.startswith(b"{")
        if self.is_stream:
            events = self._events.feed(piece, is_last=is_last)
            self.is_done |= sse.DONE in events
            return _decode(_chunks, b"[%s]" % b",".join(filter(_IS_AN_OBJECT, events)))
        self._unread += piece
        if len(self._unread) > sse.MAX_EVENT_BYTES:
            raise UpstreamError("its answer is too long")
        self.is_done = is_last
        return [_decode(_chunk, bytes(self._unread))] if is_last else []


def with_text_joined(chunks: list[Chunk]) -> list[Chunk]:
    """Joins each run of chunks that have only one choice's text and its running usage, to save work on each.

    The first chunk stays apart, since its usage may be the only one that tells of the cache.
    """
    joined, before = chunks[:1], None  # the text of the last chunk, if it has nothing else
    for chunk in chunks[1:]:
        choices = chunk.choices
        delta = choices[0].delta if choices and chunk.usage and chunk.usage.completion_tokens else None
        text = delta.content if delta and not chunk.error else None
        if not (delta and isinstance(text, str) and choices == [ChunkChoice(0, ChunkContent(text))]):
            joined.append(chunk)
            before = None
        elif before is None:
            joined.append(chunk)
            before = text
        else:
            delta.content = before = before + text
            joined[-1] = chunk
    return joined


def printable(text: str) -> str:
    """An upstream's own text, fit to be stored and shown."""
    text = text[:400]
    return text if text.isprintable() else "".join(one if one.isprintable() else " " for one in text)


def read_models(body: bytes) -> list[ListedModel] | None:
    """The models that an answer to `/models` lists, or `None` if it is no such list."""
    try:
        return _decode(_models, body).data
    except UpstreamError:
        return None


def read_slot_count(body: bytes) -> int:
    """From llama.cpp's `/props`, which a proxy may hide. Every server has the first slot."""
    try:
        return _decode(_properties, body).total_slots
    except UpstreamError:
        return 1


def _decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise UpstreamError("its answer is not in OpenAI's format") from None


def _candidate(token: str | bytes, logprob: float | None) -> Candidate:
    raw = token.encode() if isinstance(token, str) else token
    return Candidate(_UNKNOWN_TOKEN_ID, raw, _IMPOSSIBLE if logprob is None else logprob)
