"""A reply as one JSON object or as server-sent events. The route's `Call` gives the shape of its choices."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar, Protocol

import msgspec

from engine.messages import Candidate, Delta
from gateway.dialects.openai.fields import StreamOptions
from gateway.errors import ApiError
from gateway.http.errors import error_body
from gateway.http.replies import ReplyResponse
from gateway.inference.reply import Reply
from gateway.inference.request import Settled

Json = dict[str, Any]

# JSON allows these three bare in a string, but many clients would take them for the end of the line.
_LINE_SEPARATORS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class Call(Protocol):
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @property
    def stream(self) -> bool: ...
    @property
    def stream_options(self) -> StreamOptions: ...
    def opening_choice(self, index: int) -> Json | None: ...
    def streamed_choice(self, delta: Delta) -> Json: ...
    def whole_choice(self, whole: Delta) -> Json: ...


def respond(call: Call, reply: Reply) -> ReplyResponse:
    if call.stream:
        return ReplyResponse(reply, _stream(call, reply), "text/event-stream")
    return ReplyResponse(reply, _whole(call, reply), "application/json")


def token_text(candidate: Candidate) -> str:
    return candidate.raw.decode(errors="backslashreplace")


async def _whole(call: Call, reply: Reply) -> bytes:
    choices, settled = await reply.collect()
    body = _envelope(call.response_object, reply) | {
        "choices": [call.whole_choice(choice) for choice in choices]
    }
    return msgspec.json.encode(body | {"usage": _usage(settled), "saltgate": _saltgate(settled)})


async def _stream(call: Call, reply: Reply) -> AsyncIterator[bytes]:
    include_usage = call.stream_options.include_usage
    envelope = _envelope(call.chunk_object, reply) | ({"usage": None} if include_usage else {})

    def chunk(*choices: Json, **more: Json) -> bytes:
        return _event(envelope | {"choices": choices, **more})

    await reply.wait_until_started()
    for index in range(reply.choice_count):
        if opening := call.opening_choice(index):
            yield chunk(opening)
    try:
        async for event in reply.events():
            if isinstance(event, Delta):
                if event.text or event.logprobs or event.finish_reason:
                    yield chunk(call.streamed_choice(event))
            elif include_usage:
                yield chunk(call.streamed_choice(event.last_delta))
                yield chunk(usage=_usage(event), saltgate=_saltgate(event))
            else:
                yield chunk(call.streamed_choice(event.last_delta), saltgate=_saltgate(event))
    except ApiError as error:
        yield _event(error_body(error))
    yield b"data: [DONE]\n\n"


def _event(payload: object) -> bytes:
    data = msgspec.json.encode(payload)
    for separator, escaped in _LINE_SEPARATORS.items():
        data = data.replace(separator, escaped)
    return b"data: %s\n\n" % data


def _envelope(kind: str, reply: Reply) -> Json:
    return {
        "id": reply.id,
        "object": kind,
        "created": int(reply.created_at.timestamp()),
        "model": reply.model,
    }


def _usage(settled: Settled) -> Json:
    tokens = settled.record.tokens
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.prompt + tokens.output,
        "prompt_tokens_details": {
            "cached_tokens": tokens.cache_read,
            "cache_write_tokens": sum(tokens.cache_write.values()),
        },
    }


def _saltgate(settled: Settled) -> Json:
    return {
        "cost": str(settled.record.cost),
        "currency": settled.record.currency,
        "cache": settled.cache,
    }
