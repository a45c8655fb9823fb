"""A reply as numbered blocks that open, grow and close, as Responses, Anthropic and Bedrock stream it."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from engine.text.parts import Part, whole_blocks
from gateway.backends.output import Output
from gateway.inference.reply import Reply
from gateway.inference.request import Settled


class Opened(NamedTuple):
    number: int
    empty: Part


class Grew(NamedTuple):
    number: int
    more: Part


class Closed(NamedTuple):
    """It `is_cut` if the reply ended in the middle of it."""

    number: int
    whole: Part
    is_cut: bool


class Ended(NamedTuple):
    whole: Output
    settled: Settled


async def block_events(
    reply: Reply, patience: float | None = None
) -> AsyncIterator[Opened | Grew | Closed | Ended | None]:
    """`None` is for each `patience` seconds of silence. Raises `ApiError` if the reply fails."""
    closed: list[Part] = []
    current: list[Part] = []
    async for event in reply.events(patience):
        if event is None:
            yield None
            continue
        output = event.last_output if isinstance(event, Settled) else event
        for part in output.parts:
            if current and not part.continues(current[0]):
                closed += whole_blocks(current)
                current = []
                yield Closed(len(closed) - 1, closed[-1], is_cut=False)
            if not current:
                yield Opened(len(closed), msgspec.structs.replace(part, text=""))
            current.append(part)
            if part.text:
                yield Grew(len(closed), part)
        if isinstance(event, Settled):
            if current:
                closed += whole_blocks(current)
                yield Closed(len(closed) - 1, closed[-1], is_cut(output))
            yield Ended(msgspec.structs.replace(output, parts=closed), event)


def is_cut(output: Output) -> bool:
    return output.finish_reason not in ("stop", "tool_calls")


def arguments_of(call: Part) -> msgspec.Raw:
    """As the model wrote them, so that no number is rounded. They are empty if the call was cut short."""
    try:
        arguments = msgspec.json.decode(call.text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return msgspec.Raw(b"{}")
    return arguments if call.text.lstrip().startswith("{") else msgspec.Raw(b"{}")
