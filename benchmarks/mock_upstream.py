"""An OpenAI-compatible server that answers at once, as an RSGI app for Granian.

A reply has REPLY_TOKENS tokens. With `ignore_eos` it has `max_tokens` instead, one a second.
"""

import asyncio
from typing import Any

import msgspec

PROMPT_TOKENS = 12
REPLY_TOKENS = 10

_HEAD = {"id": "chatcmpl-1", "created": 1, "model": "mock"}


def _usage(tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": tokens,
        "total_tokens": PROMPT_TOKENS + tokens,
    }


def _event(*choices: dict[str, Any], tokens: int) -> bytes:
    chunk = _HEAD | {"object": "chat.completion.chunk", "choices": choices, "usage": _usage(tokens)}
    return b"data: %s\n\n" % msgspec.json.encode(chunk)


def _token(number: int, total: int) -> bytes:
    choice = {
        "index": 0,
        "delta": {"content": " word"},
        "finish_reason": "length" if number == total else None,
    }
    return _event(choice, tokens=number)


def _ending(total: int) -> bytes:
    return _event(tokens=total) + b"data: [DONE]\n\n"


_MESSAGE = {"role": "assistant", "content": " word" * REPLY_TOKENS}
_CHOICE = {"index": 0, "message": _MESSAGE, "finish_reason": "length"}
_WHOLE = msgspec.json.encode(
    _HEAD | {"object": "chat.completion", "choices": [_CHOICE], "usage": _usage(REPLY_TOKENS)}
)
_STREAM = b"".join(_token(number + 1, REPLY_TOKENS) for number in range(REPLY_TOKENS)) + _ending(REPLY_TOKENS)
_JSON, _EVENTS = [("content-type", "application/json")], [("content-type", "text/event-stream")]


async def app(scope: Any, protocol: Any) -> None:
    if scope.method == "GET":
        protocol.response_bytes(
            200, _JSON, b'{"object": "list", "data": [{"id": "mock", "owned_by": "vllm"}]}'
        )
        return
    body = msgspec.json.decode(await protocol())
    if not body.get("stream"):
        protocol.response_bytes(200, _JSON, _WHOLE)
    elif not body.get("ignore_eos"):
        protocol.response_bytes(200, _EVENTS, _STREAM)
    else:
        stream, total = protocol.response_stream(200, _EVENTS), body["max_tokens"]
        for number in range(total):
            await stream.send_bytes(_token(number + 1, total))
            await asyncio.sleep(1)
        await stream.send_bytes(_ending(total))
