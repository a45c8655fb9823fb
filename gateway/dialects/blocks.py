"""A reply as numbered blocks that open, grow and close, as Responses, Anthropic and Bedrock stream it."""

from typing import NamedTuple

import msgspec

from saltgate.engine.text.parts import ReplyPart, whole_blocks
from saltgate.gateway.backends.output import Output
from saltgate.gateway.inference.reply import Batch, Settled


class Opened(msgspec.Struct, frozen=True):
    number: int
    empty: ReplyPart


class Grew(msgspec.Struct, frozen=True):
    number: int
    more: ReplyPart


class Closed(msgspec.Struct, frozen=True):
    """A block has ended. It `is_cut` if the reply ended in the middle of it."""

    number: int
    whole: ReplyPart
    is_cut: bool


class Ended(NamedTuple):
    whole: Output
    settled: Settled


class Blocks:
    """Follows one reply's blocks."""

    def __init__(self) -> None:
        self._closed: list[ReplyPart] = []
        self._current: list[ReplyPart] = []

    def events(self, batch: Batch) -> list[Opened | Grew | Closed | Ended | None]:
        """What the reply's next batch does to them. A tick stays `None`."""
        closed, current = self._closed, self._current
        events: list[Opened | Grew | Closed | Ended | None] = []
        for event in batch:
            if event is None:
                events.append(None)
                continue
            output = event if isinstance(event, Output) else event.last_output
            for part in output.parts:
                if current and not part.continues(current[0]):
                    events.append(self._close(was_cut=False))
                if not current:
                    events.append(Opened(len(closed), msgspec.structs.replace(part, text="")))
                current.append(part)
                if part.text:
                    events.append(Grew(len(closed), part))
            if isinstance(event, Settled):
                if current:
                    events.append(self._close(was_cut=is_cut(output)))
                events.append(Ended(msgspec.structs.replace(output, parts=closed), event))
        return events

    def _close(self, *, was_cut: bool) -> Closed:
        self._closed += whole_blocks(self._current)
        self._current.clear()
        return Closed(len(self._closed) - 1, self._closed[-1], was_cut)


def is_cut(output: Output) -> bool:
    return output.finish_reason not in ("stop", "tool_calls")


def arguments_of(call: ReplyPart) -> msgspec.Raw:
    """A call's arguments as the model wrote them, so no number is rounded, or `{}` if it was cut short."""
    try:
        arguments = msgspec.json.decode(call.text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return msgspec.Raw(b"{}")
    return arguments if call.text.lstrip().startswith("{") else msgspec.Raw(b"{}")
