"""InvokeModel, which carries Anthropic's Messages and repeats their token counts."""

from collections.abc import AsyncIterator

import msgspec

from billing.clock import milliseconds, system_clock
from engine.text.chat import Json
from gateway.dialects.anthropic.answer import message_events, whole_message
from gateway.dialects.anthropic.call import MessagesCall
from gateway.inference.reply import Reply

_COUNTS = {
    "input_tokens": ("input-token-count", "inputTokenCount"),
    "output_tokens": ("output-token-count", "outputTokenCount"),
    "cache_read_input_tokens": ("cache-read-input-token-count", "cacheReadInputTokenCount"),
    "cache_creation_input_tokens": ("cache-write-input-token-count", "cacheWriteInputTokenCount"),
}


async def whole_body(call: MessagesCall, reply: Reply, headers: dict[str, str]) -> bytes:
    """It adds the counts to `headers`."""
    message = await whole_message(call, reply)
    headers |= {
        f"x-amzn-bedrock-{name}": str(message["usage"][field]) for field, (name, _) in _COUNTS.items()
    }
    headers["x-amzn-bedrock-invocation-latency"] = str(_milliseconds_into(reply))
    return msgspec.json.encode(message)


async def chunk_events(call: MessagesCall, reply: Reply) -> AsyncIterator[tuple[str, Json]]:
    metrics: Json = {}
    async for event in message_events(call, reply, None):
        if event["type"] != "message_start":
            metrics.setdefault("firstByteLatency", _milliseconds_into(reply))
        if event["type"] == "message_delta":
            metrics |= {name: event["usage"][field] for field, (_, name) in _COUNTS.items()}
        elif event["type"] == "message_stop":
            event["amazon-bedrock-invocationMetrics"] = metrics | {
                "invocationLatency": _milliseconds_into(reply)
            }
        yield "chunk", {"bytes": msgspec.json.encode(event)}


def _milliseconds_into(reply: Reply) -> int:
    return milliseconds(system_clock()) - milliseconds(reply.created_at)
