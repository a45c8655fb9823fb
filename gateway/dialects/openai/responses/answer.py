"""A reply as a response object, or as its events in the order that the SDK insists on."""

from collections.abc import AsyncIterator, Iterator
from itertools import count

import msgspec

from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.blocks import Blocks, Closed, Ended, Grew, Opened, is_cut
from saltgate.gateway.dialects.openai.errors import headers_for
from saltgate.gateway.dialects.openai.freeform import InputReader
from saltgate.gateway.dialects.openai.responses.call import ResponsesCall
from saltgate.gateway.dialects.openai.responses.items import CALL_KINDS, Item
from saltgate.gateway.dialects.openai.responses.storage import Storage
from saltgate.gateway.dialects.openai.responses.tools import echoed
from saltgate.gateway.dialects.shared import (
    EVENT_STREAM,
    JSON,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    named_event,
    reasoning_tokens,
    saltgate_object,
    writes_by_ttl,
)
from saltgate.gateway.dialects.tiers import openai_name
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.errors import error_body
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.reply import Reply, Settled

_CUT_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_FAILURE_CODES = {code: code for code in ("context_length_exceeded", "rate_limit_exceeded")} | {
    "invalid_value": "invalid_prompt"
}
_EVENT_NAMES = {
    "assistant": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class Answer:
    def __init__(self, call: ResponsesCall, inputs: list[Item], reply: Reply, storage: Storage) -> None:
        self._call = call
        self._inputs = inputs
        self._reply = reply
        self._storage = storage
        self._open, self._input_reader = Item("assistant", []), InputReader()  # of a stream
        self._open_delta: Json | None = None  # what all deltas of the open item have
        self._numbers = count()
        self._id = reply.id_with("resp")
        self._fixed: Json = _settings_of(call) | {
            "id": self._id,
            "object": "response",
            "created_at": int(reply.created_at.timestamp()),
            "service_tier": openai_name(reply.tier),
            "status": "in_progress",
            "store": call.store and storage.is_offered,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    @property
    def _begun(self) -> Json:
        return self._fixed | {"model": self._reply.model}  # a fallback may take over

    def respond(self) -> ReplyResponse:
        headers = headers_for(self._reply.id, self._reply.rates)
        if self._call.stream:
            return ReplyResponse(self._reply, self._stream(), EVENT_STREAM, headers)
        return ReplyResponse(self._reply, self._whole(), JSON, headers)

    async def _whole(self) -> bytes:
        [output], settled = await self._reply.collect()
        return msgspec.json.encode(await self._finish(output, settled))

    async def _stream(self) -> AsyncIterator[bytes]:
        await self._reply.wait_until_started(KEEP_ALIVE_SECONDS)
        blocks, encode = Blocks(), self._encode
        unsent = encode({"type": "response.created", "response": self._begun})
        unsent += encode({"type": "response.in_progress", "response": self._begun})
        try:
            async for batch in self._reply.batches(KEEP_ALIVE_SECONDS):
                for event in blocks.events(batch):
                    if isinstance(event, Grew):
                        text = event.more.text
                        is_input = self._open.kind == "custom_tool_call"
                        unsent += self._delta(self._input_reader.read(text) if is_input else text)
                    elif isinstance(event, Ended):
                        if unsent:  # it need not wait for the response to be stored
                            yield unsent
                        response = await self._finish(*event)
                        ending = {"type": f"response.{response['status']}", "response": response}
                        unsent = encode(ending | {"saltgate": response["saltgate"]})
                    elif isinstance(event, Opened):
                        unsent += self._opened(event)
                    else:
                        unsent += self._closed(event) if event else KEEP_ALIVE
                if unsent:
                    yield unsent
                    unsent = b""
        except ApiError as error:
            # The SDK raises only at an event that has `error`, and other clients wait for `response.failed`.
            told = {"code": error.code, "message": str(error), "param": error.param}
            unsent = encode({"type": "error", **told, "error": error_body(error).error})
            cause = {"code": _FAILURE_CODES.get(error.code, "server_error"), "message": str(error)}
            failure = {"status": "failed", "store": False, "error": cause}
            yield unsent + encode({"type": "response.failed", "response": self._begun | failure})

    def _encode(self, event: Json) -> bytes:
        return named_event(event | {"sequence_number": next(self._numbers)})

    def _item(self, part: ReplyPart, number: int) -> Item:
        return Item.of(part, self._call.tool_names).named(self._id, f"o{number}")

    def _opened(self, block: Opened) -> bytes:
        self._open = item = self._item(block.empty, block.number)
        self._input_reader, has_parts = InputReader(), item.kind not in CALL_KINDS
        name, place = _EVENT_NAMES.get(item.kind), {"output_index": block.number}
        self._open_delta = (
            place | {"type": f"{name}.delta", **_inside(item), **_logprobs(item)} if name else None
        )
        empty: Json = item.wire("in_progress") | ({"content": []} if has_parts else {})
        events: list[Json] = [{"type": "response.output_item.added", "item": empty}]
        if has_parts:
            events.append(
                {"type": "response.content_part.added", **_inside(item), "part": item.wire_part("")}
            )
        return b"".join([self._encode(place | event) for event in events])

    def _delta(self, text: str) -> bytes:
        return self._encode(self._open_delta | {"delta": text}) if text and self._open_delta else b""

    def _closed(self, block: Closed) -> bytes:
        item, rest = self._item(block.whole, block.number), self._delta(self._input_reader.rest())
        done = item.wire("incomplete" if block.is_cut else "completed")
        events: list[Json] = [*_endings(item), {"type": "response.output_item.done", "item": done}]
        return rest + b"".join([self._encode({"output_index": block.number} | event) for event in events])

    async def _finish(self, output: Output, settled: Settled) -> Json:
        """The final response. It is stored before the client sees it, so the next can go on from it."""
        options = self._call.prompt_cache_options
        items = [self._item(part, number) for number, part in enumerate(output.parts)]
        status = "incomplete" if is_cut(output) and not options.prewarm else "completed"
        response = self._begun | {
            "status": status,
            "output": [item.wire(status if item is items[-1] else "completed") for item in items],
            "usage": _usage(output, settled),
            "saltgate": saltgate_object(settled),
        }
        if status == "completed":
            response["completed_at"] = int(settled.record.finished_at.timestamp())
        else:
            response["incomplete_details"] = {"reason": _CUT_REASONS.get(str(output.finish_reason))}
        if options.comparison_response_id:
            response["prompt_cache_diagnostics"] = {"type": "unavailable"}  # `saltgate.cache.miss` says why
        if response["store"] and self._reply.is_replayed:
            response["store"] = await self._storage.has(self._id)  # one that was deleted stays so
        elif response["store"]:
            response["store"] = await self._storage.save(response, self._inputs, items)
        return response


def _endings(item: Item) -> Iterator[Json]:
    """The events that repeat an item's whole text. A search for tools has none."""
    done = {"type": f"{_EVENT_NAMES.get(item.kind)}.done", **_inside(item)}
    if item.kind == "function_call":
        yield done | {"name": item.name, "arguments": item.text}
    elif item.kind == "custom_tool_call":
        yield done | {"input": item.text}
    elif item.kind not in CALL_KINDS:
        yield done | {"text": item.text, **_logprobs(item)}
        yield {"type": "response.content_part.done", **_inside(item), "part": item.wire_part(item.text)}


def _inside(item: Item) -> Json:
    return {"item_id": item.id} | ({} if item.kind in CALL_KINDS else {"content_index": 0})


def _logprobs(item: Item) -> Json:
    return {"logprobs": []} if item.kind == "assistant" else {}


def _settings_of(call: ResponsesCall) -> Json:
    """The fields in which a response repeats what it was asked."""
    same = ("instructions", "previous_response_id", "metadata", "max_output_tokens", "temperature", "top_p")
    given_format = msgspec.structs.asdict(call.text.format) if call.text.format else {"type": "text"}
    text_format = {name: value for name, value in given_format.items() if value is not None}
    return {name: getattr(call, name) for name in same} | {
        "tools": echoed(call.tools),
        "tool_choice": _tool_choice_of(call),
        "parallel_tool_calls": call.parallel_tool_calls,
        "text": {"format": ({"name": "answer"} if "schema" in text_format else {}) | text_format},
        "truncation": call.truncation,
    }


def _tool_choice_of(call: ResponsesCall) -> Json | str:
    if isinstance(call.tool_choice, str):
        return call.tool_choice
    choice = call.neutral_tool_choice
    tools = [tool.reference() for tool in map(call.tool_names.called, choice.names)]
    if not tools:
        return choice.mode
    if call.tool_choice.get("type") == "allowed_tools":
        return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}
    return tools[0]


def _usage(output: Output, settled: Settled) -> Json:
    tokens = settled.record.tokens
    writes = writes_by_ttl(tokens, "30m", "12h")
    return {
        "input_tokens": tokens.prompt,
        "input_tokens_details": {
            "cached_tokens": tokens.cache_read,
            "cache_write_tokens": sum(writes.values()),
            "cache_write_tokens_details": {f"ttl_{ttl}_tokens": written for ttl, written in writes.items()},
        },
        "output_tokens": tokens.output,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens(settled, [output])},
        "total_tokens": tokens.prompt + tokens.output,
    }
