"""A reply as numbered blocks that open, grow and close, as Responses, Anthropic and Bedrock stream it."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from saltgate.engine.text.parts import ReplyPart, whole_blocks
from saltgate.gateway.backends.output import Output
from saltgate.gateway.inference.reply import Reply, Settled


class Opened(NamedTuple):
    number: int
    empty: ReplyPart


class Grew(NamedTuple):
    number: int
    more: ReplyPart


class Closed(NamedTuple):
    """A block has ended. It `is_cut` if the reply ended in the middle of it."""

    number: int
    whole: ReplyPart
    is_cut: bool


class Ended(NamedTuple):
    whole: Output
    settled: Settled


async def block_events(
    reply: Reply, tick_seconds: float | None = None
) -> AsyncIterator[Opened | Grew | Closed | Ended | None]:
    """Yields the blocks' events, and `None` after each `tick_seconds`. May raise `ApiError`."""
    closed: list[ReplyPart] = []
    current: list[ReplyPart] = []
    async for event in reply.events(tick_seconds):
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


def arguments_of(call: ReplyPart) -> msgspec.Raw:
    """A call's arguments as the model wrote them, so no number is rounded, or `{}` if it was cut short."""
    try:
        arguments = msgspec.json.decode(call.text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return msgspec.Raw(b"{}")
    return arguments if call.text.lstrip().startswith("{") else msgspec.Raw(b"{}")
