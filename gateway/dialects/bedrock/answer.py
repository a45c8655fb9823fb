"""A reply as Converse's answer or events, or as InvokeModel's, which carry Anthropic's Messages."""

from collections.abc import AsyncIterator, Iterator

import msgspec

from saltgate.billing.core.clock import milliseconds, system_clock
from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.dialects.anthropic.answer import SIGNATURE, message_events, whole_message
from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.dialects.bedrock.call import ConverseCall
from saltgate.gateway.dialects.bedrock.event_stream import TypedEvent
from saltgate.gateway.dialects.blocks import Blocks, Closed, Ended, Grew, Opened, arguments_of
from saltgate.gateway.dialects.shared import (
    KEEP_ALIVE_SECONDS,
    filled_context,
    saltgate_object,
    writes_by_ttl,
)
from saltgate.gateway.inference.reply import Reply, Settled

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "content_filtered",
    "grammar_failed": "malformed_model_output",
}
# The format has no comments, and the SDKs pass over an event that they do not know.
_PING: TypedEvent = "ping", {}
_COUNTS = {
    "input_tokens": ("input-token-count", "inputTokenCount"),
    "output_tokens": ("output-token-count", "outputTokenCount"),
    "cache_read_input_tokens": ("cache-read-input-token-count", "cacheReadInputTokenCount"),
    "cache_creation_input_tokens": ("cache-write-input-token-count", "cacheWriteInputTokenCount"),
}


async def whole_answer(call: ConverseCall, reply: Reply) -> bytes:
    [output], settled = await reply.collect()
    message = {"role": "assistant", "content": [_block(part) for part in output.parts]}
    return msgspec.json.encode(
        {"output": {"message": message}} | _stop(call, reply, settled) | _metadata(settled)
    )


async def converse_events(call: ConverseCall, reply: Reply) -> AsyncIterator[list[TypedEvent]]:
    """ConverseStream's events in batches. Raises `ApiError` if the reply fails."""
    await reply.wait_until_started(KEEP_ALIVE_SECONDS)
    blocks, events = Blocks(), list[TypedEvent]([("messageStart", {"role": "assistant"})])
    async for batch in reply.batches(KEEP_ALIVE_SECONDS):
        for event in blocks.events(batch):
            if isinstance(event, Grew):
                events.append(_delta(event.number, _more(event.more)))
            else:
                events += _events_of(call, reply, event)
        yield events
        events = []


def _events_of(
    call: ConverseCall, reply: Reply, event: Opened | Closed | Ended | None
) -> Iterator[TypedEvent]:
    match event:
        case Opened(number, ReplyPart(kind="call") as part):
            start = {"toolUse": {"toolUseId": part.call_id, "name": part.name}}
            yield "contentBlockStart", {"start": start, "contentBlockIndex": number}
        case Closed(number, part):
            if part.kind == "reasoning":
                yield _delta(number, {"reasoningContent": {"signature": SIGNATURE}})
            yield "contentBlockStop", {"contentBlockIndex": number}
        case Ended(_, settled):
            yield "messageStop", _stop(call, reply, settled)
            yield "metadata", _metadata(settled)
        case None:
            yield _PING


def _delta(number: int, delta: Json) -> TypedEvent:
    return "contentBlockDelta", {"delta": delta, "contentBlockIndex": number}


def _more(part: ReplyPart) -> Json:
    if part.kind == "call":
        return {"toolUse": {"input": part.text}}
    return {"reasoningContent": {"text": part.text}} if part.kind == "reasoning" else {"text": part.text}


def _block(part: ReplyPart) -> Json:
    if part.kind == "call":
        return {"toolUse": {"toolUseId": part.call_id, "name": part.name, "input": arguments_of(part)}}
    if part.kind == "reasoning":
        return {"reasoningContent": {"reasoningText": {"text": part.text, "signature": SIGNATURE}}}
    return {"text": part.text}


def _stop(call: ConverseCall, reply: Reply, settled: Settled) -> Json:
    last, is_full = settled.last_output, filled_context(reply, settled, call.inference_config.max_tokens)
    reason = "stop_sequence" if last.stop_string else _STOP_REASONS[str(last.finish_reason)]
    return {
        "stopReason": "model_context_window_exceeded" if is_full else reason,
        # boto3 drops the fields that it does not know, but none in here.
        "additionalModelResponseFields": {
            "stop_sequence": last.stop_string,
            "saltgate": saltgate_object(settled),
        },
    }


def _metadata(settled: Settled) -> Json:
    record, tokens = settled.record, settled.record.tokens
    writes = writes_by_ttl(tokens)
    usage = {
        "inputTokens": tokens.uncached,
        "outputTokens": tokens.output,
        "totalTokens": tokens.prompt + tokens.output,
        "cacheReadInputTokens": tokens.cache_read,
        "cacheWriteInputTokens": sum(writes.values()),
        "cacheDetails": [{"ttl": ttl, "inputTokens": written} for ttl, written in writes.items()],
    }
    latency = max(0, int((record.finished_at - record.created_at).total_seconds() * 1000))
    return {
        "usage": usage,
        "metrics": {"latencyMs": latency},
        "serviceTier": {"type": record.tier},
        "saltgate": saltgate_object(settled),
    }


async def whole_body(call: MessagesCall, reply: Reply, headers: dict[str, str]) -> bytes:
    """InvokeModel's body for a reply that does not stream. Its token counts are also added to `headers`."""
    message = await whole_message(call, reply)
    for field, (name, _) in _COUNTS.items():
        headers[f"x-amzn-bedrock-{name}"] = str(message["usage"][field])
    headers["x-amzn-bedrock-invocation-latency"] = str(_milliseconds_into(reply))
    return msgspec.json.encode(message)


async def chunk_events(call: MessagesCall, reply: Reply) -> AsyncIterator[list[TypedEvent]]:
    metrics: Json = {}

    def chunk(event: Json) -> TypedEvent:
        if event["type"] == "ping":
            return _PING
        if not metrics and event["type"] != "message_start":
            metrics["firstByteLatency"] = _milliseconds_into(reply)
        if event["type"] == "message_delta":
            metrics.update({name: event["usage"][field] for field, (_, name) in _COUNTS.items()})
        elif event["type"] == "message_stop":
            metrics["invocationLatency"] = _milliseconds_into(reply)
            event["amazon-bedrock-invocationMetrics"] = metrics
        return "chunk", {"bytes": msgspec.json.encode(event)}

    async for events in message_events(call, reply, KEEP_ALIVE_SECONDS):
        yield list(map(chunk, events))


def _milliseconds_into(reply: Reply) -> int:
    return milliseconds(system_clock()) - milliseconds(reply.created_at)
