"""A reply of Chat or Completions, as one JSON object or as server-sent events."""

from collections.abc import AsyncIterator
from typing import ClassVar, Protocol

import msgspec

from saltgate.engine.messages import Candidate
from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import PartKind, ReplyPart
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.openai.errors import headers_for
from saltgate.gateway.dialects.openai.fields import GenerationFields
from saltgate.gateway.dialects.shared import (
    EVENT_STREAM,
    JSON,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    TextEvents,
    data_event,
    reasoning_tokens,
    saltgate_object,
)
from saltgate.gateway.dialects.tiers import openai_name
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.errors import error_body
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.reply import Reply, Settled

_DONE = b"data: [DONE]\n\n"


class Choices(Protocol):
    """The shape of a route's choices."""

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    texts: ClassVar[tuple[PartKind, ...]]  # the kinds of part that it streams as they are

    def opening(self, index: int) -> Json | None: ...
    def streamed(self, output: Output) -> Json: ...
    def whole(self, output: Output) -> Json: ...


def respond(
    call: GenerationFields, choices: Choices, reply: Reply, *, patience: float | None = None
) -> ReplyResponse:
    """A stream holds its headers back for `patience` seconds, so that an early error gets its own status."""
    headers = headers_for(reply.id, reply.rates)
    if call.stream:
        chunks = _Chunks(choices, reply, include_usage=bool(call.stream_options.include_usage))
        events = _stream(chunks, reply, KEEP_ALIVE_SECONDS if patience is None else patience)
        return ReplyResponse(reply, events, EVENT_STREAM, headers)
    return ReplyResponse(reply, _whole(choices, reply), JSON, headers)


def token_text(candidate: Candidate) -> str:
    return candidate.raw.decode(errors="backslashreplace")


def finish_reason_of(output: Output) -> str | None:
    return "length" if output.finish_reason == "grammar_failed" else output.finish_reason


async def _whole(choices: Choices, reply: Reply) -> bytes:
    outputs, settled = await reply.collect()
    body = _envelope(choices.response_object, reply) | {"choices": [choices.whole(one) for one in outputs]}
    body |= {"usage": _usage(settled, outputs), "saltgate": saltgate_object(settled)}
    return msgspec.json.encode(body)


class _Chunks:
    """Encodes one stream's events."""

    def __init__(self, choices: Choices, reply: Reply, *, include_usage: bool) -> None:
        self._choices = choices
        self._reply = reply
        self._include_usage = include_usage
        self._envelope = _envelope(choices.chunk_object, reply) | ({"usage": None} if include_usage else {})
        self._ended: list[Output] = []
        self._texts: dict[tuple[int, PartKind], TextEvents] = {}  # no fallback takes over after an output

    def opening(self) -> bytes:
        openings = map(self._choices.opening, range(self._reply.choice_count))
        return b"".join([self._chunk(opening) for opening in openings if opening])

    def of(self, event: Output | Settled | None) -> bytes:
        if not isinstance(event, Output):
            return self._ending(event) if event else KEEP_ALIVE
        if event.finish_reason:
            self._ended.append(event)
        elif len(event.parts) == 1 and not event.logprobs:
            if (part := event.parts[0]).kind in self._choices.texts:
                key = event.choice, part.kind
                return (self._texts.get(key) or self._new_texts(*key)).of(part.text)
        elif not (event.parts or event.logprobs):
            return b""
        return self._chunk(self._choices.streamed(event))

    def _new_texts(self, choice: int, kind: PartKind) -> TextEvents:
        texts = self._texts[choice, kind] = TextEvents(
            lambda text: self._chunk(self._choices.streamed(Output(choice, [ReplyPart(kind, text)])))
        )
        return texts

    def _ending(self, settled: Settled) -> bytes:
        last, saltgate = self._choices.streamed(settled.last_output), saltgate_object(settled)
        if not self._include_usage:
            return self._chunk(last, saltgate=saltgate) + _DONE
        usage = _usage(settled, [*self._ended, settled.last_output])
        return self._chunk(last) + self._chunk(usage=usage, saltgate=saltgate) + _DONE

    def _chunk(self, *own: Json, **more: Json) -> bytes:
        model = self._reply.model  # it may be a fallback
        return data_event(self._envelope | {"model": model, "choices": own, **more})


async def _stream(chunks: _Chunks, reply: Reply, patience: float) -> AsyncIterator[bytes]:
    if not await reply.wait_until_started(patience):
        yield KEEP_ALIVE
    unsent = chunks.opening()
    try:
        async for batch in reply.batches(KEEP_ALIVE_SECONDS):
            if unsent := unsent + b"".join(map(chunks.of, batch)):
                yield unsent
                unsent = b""
    except ApiError as error:
        yield data_event(error_body(error)) + _DONE


def _envelope(kind: str, reply: Reply) -> Json:
    return {
        "id": reply.id,
        "object": kind,
        "created": int(reply.created_at.timestamp()),
        "model": reply.model,
        "service_tier": openai_name(reply.tier),
    }


def _usage(settled: Settled, outputs: list[Output]) -> Json:
    tokens, reasoning = settled.record.tokens, reasoning_tokens(settled, outputs)
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.prompt + tokens.output,
        "prompt_tokens_details": {
            "cached_tokens": tokens.cache_read,
            "cache_write_tokens": sum(tokens.cache_write.values()),
        },
        **({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {}),
    }
