"""A reply as a message, or as its events. Bedrock's InvokeModel carries the same."""

from collections.abc import AsyncIterator, Iterator

from saltgate.billing.prices.tiers import Tier
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.dialects.blocks import Blocks, Closed, Ended, Grew, Opened, arguments_of
from saltgate.gateway.dialects.shared import filled_context, reasoning_tokens, saltgate_object, writes_by_ttl
from saltgate.gateway.dialects.tiers import anthropic_name
from saltgate.gateway.inference.reply import Reply, Settled

SIGNATURE = "unsigned"
"""Clients drop reasoning that has no signature. We check none: a tenant may write its own prompt."""

_PING = {"type": "ping"}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
    "grammar_failed": "schema_enforcement_failed",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def whole_message(call: MessagesCall, reply: Reply) -> Json:
    [output], settled = await reply.collect()
    return _begun(call, reply, settled.record.tokens) | {
        "content": [_block(call, part) for part in output.parts],
        **_stop(call, reply, settled),
        "usage": _final_usage(output, settled),
        "saltgate": saltgate_object(settled),
    }


async def message_events(call: MessagesCall, reply: Reply, ping_seconds: float) -> AsyncIterator[list[Json]]:
    """A stream's events in batches, with a ping after each `ping_seconds`. Raises `ApiError` if it fails."""
    # The SDK takes the split by TTL only from `message_start`, so that waits until the split is known.
    while not await reply.wait_until_started(ping_seconds):
        yield [_PING]
    blocks, message = Blocks(), _begun(call, reply, reply.prompt_tokens or Tokens())
    events: list[Json] = [{"type": "message_start", "message": message}]
    async for batch in reply.batches(ping_seconds):
        for event in blocks.events(batch):
            if isinstance(event, Grew):
                if not _is_hidden(call, event.more):
                    kind, field = _DELTAS[event.more.kind]
                    events.append(_delta(event.number, {"type": kind, field: event.more.text}))
            else:
                events += _events_of(call, reply, event)
        yield events
        events = []


def _events_of(call: MessagesCall, reply: Reply, event: Opened | Closed | Ended | None) -> Iterator[Json]:
    match event:
        case Opened(number, part):
            block = _block(call, part) | ({"signature": ""} if part.kind == "reasoning" else {})
            yield {"type": "content_block_start", "content_block": block, "index": number}
        case Closed(number, part):
            if part.kind == "reasoning":
                yield _delta(number, {"type": "signature_delta", "signature": SIGNATURE})
            yield {"type": "content_block_stop", "index": number}
        case Ended(whole, settled):
            saltgate, usage = saltgate_object(settled), _final_usage(whole, settled)
            stop = _stop(call, reply, settled)
            yield {"type": "message_delta", "delta": stop, "usage": usage, "saltgate": saltgate}
            yield {"type": "message_stop", "saltgate": saltgate}
        case None:
            yield _PING


def _delta(number: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "delta": delta, "index": number}


def _block(call: MessagesCall, part: ReplyPart) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments_of(part)}
    if part.kind == "reasoning":
        thinking = "" if _is_hidden(call, part) else part.text
        return {"type": "thinking", "thinking": thinking, "signature": SIGNATURE}
    return {"type": "text", "text": part.text}


def _is_hidden(call: MessagesCall, part: ReplyPart) -> bool:
    return part.kind == "reasoning" and call.thinking is not None and call.thinking.display == "omitted"


def _begun(call: MessagesCall, reply: Reply, tokens: Tokens) -> Json:
    message: Json = {
        "id": reply.id_with("msg"),
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(tokens, reply.tier),
    }
    if call.diagnostics.previous_message_id:  # `saltgate.cache.miss` says why
        return message | {"diagnostics": {"cache_miss_reason": {"type": "unavailable"}}}
    return message


def _stop(call: MessagesCall, reply: Reply, settled: Settled) -> Json:
    last = settled.last_output
    reason = "stop_sequence" if last.stop_string else _STOP_REASONS[str(last.finish_reason)]
    if filled_context(reply, settled, call.max_tokens):
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": last.stop_string}


def _final_usage(output: Output, settled: Settled) -> Json:
    thinking = reasoning_tokens(settled, [output])
    details = {"output_tokens_details": {"thinking_tokens": thinking}} if thinking else {}
    return _usage(settled.record.tokens, settled.record.tier) | details


def _usage(tokens: Tokens, tier: Tier) -> Json:
    writes = writes_by_ttl(tokens, "5m", "1h")
    return {
        "input_tokens": tokens.uncached,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": sum(writes.values()),
        "cache_creation": {f"ephemeral_{ttl}_input_tokens": written for ttl, written in writes.items()},
        "output_tokens": tokens.output,
        "service_tier": anthropic_name(tier),
    }
