"""What the answers of all dialects have in common."""

import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec

from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.ttl import ttl_name, ttl_seconds
from saltgate.engine.text.chat import Json
from saltgate.gateway.backends.output import Output
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.reply import Reply, Settled
from saltgate.gateway.omissions import Omissions

T = TypeVar("T")

EVENT_STREAM = "text/event-stream"
JSON = "application/json"

KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_SECONDS = 10
"""How often a stream gets bytes at the least, and so how long a refusal can still have an HTTP status."""

_SPARE_TOKENS = 8  # of its context, that an upstream may keep back
_PLACEHOLDER = secrets.token_hex()  # no name in an event can equal it
# JSON allows these three bare in a string, but many clients would take them for the end of the line.
_LINE_SEPARATORS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def _json_in_a_line(payload: object) -> bytes:
    data = msgspec.json.encode(payload)
    if not data.isascii():
        for separator, escaped in _LINE_SEPARATORS.items():
            data = data.replace(separator, escaped)
    return data


def json_line(payload: object) -> bytes:
    return _json_in_a_line(payload) + b"\n"


def data_event(payload: object) -> bytes:
    return b"data: %s\n\n" % _json_in_a_line(payload)


def named_event(payload: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (payload["type"].encode(), _json_in_a_line(payload))


class TextEvents:
    """Events that differ only in one string of JSON. What `encode` puts around that is encoded once."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._before, self._after = encode(_PLACEHOLDER).split(_json_in_a_line(_PLACEHOLDER))

    def of(self, text: str) -> bytes:
        return self._before + _json_in_a_line(text) + self._after


def saltgate_object(settled: Settled) -> Json:
    record = settled.record
    return {
        "cost": str(record.cost),
        "currency": record.currency,
        "cache": record.cache,
        "speculation": record.speculation,
        **({"ignored": settled.ignored} if settled.ignored else {}),
    }


def saltgate_note(omissions: Omissions) -> Json:
    """What an answer that has no bill adds, to name what it left out."""
    return {"saltgate": {"ignored": omissions.ignored}} if omissions.ignored else {}


def writes_by_ttl(tokens: Tokens, *always: str) -> dict[str, int]:
    """Written tokens by TTL, longest first. Each has its shortest name: a price may call "1h" "60m"."""
    writes = Counter({ttl_seconds(ttl, "ttl"): 0 for ttl in always})
    for ttl, count in tokens.cache_write.items():
        writes[ttl_seconds(ttl, "ttl")] += count
    return {ttl_name(seconds): writes[seconds] for seconds in sorted(writes, reverse=True)}


def reasoning_tokens(settled: Settled, choices: list[Output]) -> int:
    return min(sum(choice.reasoning_tokens for choice in choices), settled.record.tokens.output)


def filled_context(reply: Reply, settled: Settled, max_tokens: int | None) -> bool:
    """Whether the context ended the reply short of `max_tokens`."""
    tokens = settled.record.tokens
    is_full = reply.context is not None and tokens.prompt + tokens.output + _SPARE_TOKENS >= reply.context
    return is_full and settled.last_output.finish_reason == "length" and tokens.output < (max_tokens or 0)


async def ending_in_error(
    batches: AsyncIterator[list[T]], encode: Callable[[T], bytes], encode_error: Callable[[ApiError], bytes]
) -> AsyncIterator[bytes]:
    """Encodes a stream, with an error as its last event. One before the first is raised instead."""
    yield b"".join(map(encode, await anext(batches)))
    try:
        async for events in batches:
            if events:
                yield b"".join(map(encode, events))
    except ApiError as error:
        yield encode_error(error)
