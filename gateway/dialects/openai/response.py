"""A reply of Chat or Completions, as one JSON object or as server-sent events."""

from collections.abc import AsyncIterator
from typing import ClassVar, Protocol

import msgspec

from saltgate.engine.messages import Candidate
from saltgate.engine.text.chat import Json
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.openai.errors import headers_for
from saltgate.gateway.dialects.openai.fields import GenerationFields
from saltgate.gateway.dialects.shared import (
    EVENT_STREAM,
    JSON,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    data_event,
    reasoning_tokens,
    saltgate_object,
)
from saltgate.gateway.dialects.tiers import openai_name
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.errors import error_body
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.reply import Reply, Settled


class Choices(Protocol):
    """The shape of a route's choices."""

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def opening(self, index: int) -> Json | None: ...
    def streamed(self, output: Output) -> Json: ...
    def whole(self, output: Output) -> Json: ...


def respond(
    call: GenerationFields, choices: Choices, reply: Reply, *, patience: float | None = None
) -> ReplyResponse:
    """A stream holds its headers back for `patience` seconds, so that an early error gets its own status."""
    headers = headers_for(reply.id, reply.rates)
    if call.stream:
        events = _stream(
            choices,
            reply,
            KEEP_ALIVE_SECONDS if patience is None else patience,
            include_usage=bool(call.stream_options.include_usage),
        )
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


async def _stream(
    choices: Choices, reply: Reply, patience: float, *, include_usage: bool
) -> AsyncIterator[bytes]:
    envelope = _envelope(choices.chunk_object, reply) | ({"usage": None} if include_usage else {})
    ended: list[Output] = []

    def chunk(*own: Json, **more: Json) -> bytes:
        return data_event(envelope | {"model": reply.model, "choices": own, **more})  # it may be a fallback

    if not await reply.wait_until_started(patience):
        yield KEEP_ALIVE
    for index in range(reply.choice_count):
        if opening := choices.opening(index):
            yield chunk(opening)
    try:
        async for event in reply.events(KEEP_ALIVE_SECONDS):
            if isinstance(event, Output):
                if event.finish_reason:
                    ended.append(event)
                if event.parts or event.logprobs or event.finish_reason:
                    yield chunk(choices.streamed(event))
            elif event and include_usage:
                yield chunk(choices.streamed(event.last_output))
                yield chunk(usage=_usage(event, [*ended, event.last_output]), saltgate=saltgate_object(event))
            elif event:
                yield chunk(choices.streamed(event.last_output), saltgate=saltgate_object(event))
            else:
                yield KEEP_ALIVE
    except ApiError as error:
        yield data_event(error_body(error))
    yield b"data: [DONE]\n\n"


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
