"""Puts whole tool calls together from a stream's pieces, however its server cuts and labels them."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from saltgate.engine.text.json_arguments import JsonArguments
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.upstream.wire import ChunkFunction, ChunkToolCall, UpstreamError

_MOST_CALLS = 4096
_BEGUN_OBJECT = re.compile(r"\{\s*[^\s}]")


@dataclass(eq=False)
class _Call:
    """One call so far. One that `repeats` another came under its labels, and may be only a copy of it."""

    index: int | None
    id: str | int | None
    name: str = ""
    repeats: "_Call | None" = None
    must_repeat: bool = False  # it has no name or id of its own, so it cannot be a further call
    arguments: str = ""
    sent: int | None = None  # characters of the arguments, once the call has been opened
    _is_cumulative: bool = False
    _scanner: JsonArguments = field(default_factory=JsonArguments)

    @property
    def is_whole(self) -> bool:
        return self._scanner.are_whole

    @property
    def has_arguments(self) -> bool:
        """Whether it has more than `{}`, which some servers send before the real ones."""
        return bool(_BEGUN_OBJECT.match(self.arguments))

    def extend(self, text: str) -> None:
        if self.arguments and len(text) > len(self.arguments) and text.startswith(self.arguments):
            # Some servers send all they have so far. Only where a value is due can this be a nested object.
            self._is_cumulative |= not self.arguments.rstrip().endswith((":", "[", ","))
        if self._is_cumulative:
            text = text.removeprefix(self.arguments)
        text = text if self.arguments else text.lstrip()
        self.arguments += self._scanner.read(text)[0] if (self.arguments or text).startswith("{") else text

    def restart(self) -> None:
        self.arguments, self._scanner = "", JsonArguments()

    def close(self) -> None:
        """Reads arguments that were encoded twice, or that a tool without parameters leaves out."""
        text = "{}" if self.arguments.strip() in ("", "null") else self.arguments
        if text.startswith('"') and isinstance(inner := _decoded(text), str):
            text = inner or "{}"
        if text != self.arguments:
            self.restart()
            self.extend(text)


class CallAssembler:
    """Takes one choice's pieces, and gives its calls one after another, each as early as it is certain."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._calls: list[_Call] = []
        self._finished = 0  # calls that have been given in full, or dropped

    @property
    def is_cut(self) -> bool:
        """Whether a call's arguments broke off. It is known after the last `take`."""
        return any(not call.is_whole and not call.repeats for call in self._calls)

    def add(self, piece: ChunkToolCall) -> str:
        """Takes a piece, and returns the text that it brought."""
        function = piece.function or ChunkFunction()
        name, given = function.name or "", function.arguments
        text = (
            given if isinstance(given, str) else "" if given is None else msgspec.json.encode(given).decode()
        )
        call = self._named_by(piece, name, text) if name else self._unnamed(piece, text)
        if call.is_whole and text.lstrip().startswith("{"):
            if call.has_arguments and call.name:
                call = self._begin(_Call(call.index, call.id, call.name, repeats=call, must_repeat=True))
            else:
                call.restart()
        if not call.is_whole:
            call.extend(text)
        return name + text

    def take(self, *, is_last: bool, was_cut: bool = False) -> list[ReplyPart]:
        """What is new. If the reply `was_cut`, arguments that have not begun are missing, and not empty."""
        parts = []
        for call in self._calls[self._finished :]:
            if is_last and (call.arguments or not (call.repeats or (was_cut and call is self._calls[-1]))):
                call.close()
            if call.repeats and (is_last or (call.is_whole and call.has_arguments)):
                self._settle_repeat(call, call.repeats)
            elif not (is_last or (call.name and call.has_arguments and not call.repeats)):
                break
            if not call.repeats:
                parts += _news_of(call)
            if not (call.is_whole or is_last):
                break
            self._finished += 1
        return parts

    def _named_by(self, piece: ChunkToolCall, name: str, text: str) -> _Call:
        """The call that a piece with a name begins, or that it only names once more."""
        call = self._labelled(piece)
        if call is None:
            return self._begin(_Call(piece.index, piece.id, name))
        if piece.id and call.id and piece.id != call.id:  # some servers give every piece with a name a new id
            goes_on = text and name == call.name and piece.index is not None and not call.is_whole
            return call if goes_on else self._begin(_Call(piece.index, piece.id, name))
        if not call.name or (not call.arguments and self._is_rest_of_name(call, name)):
            call.name, call.id = name if name.startswith(call.name) else call.name + name, call.id or piece.id
            return call
        if name == call.name and not call.is_whole:
            return call
        may_repeat = name == call.name and (call.id or piece.index is not None)
        if may_repeat and not call.has_arguments:
            return call
        return self._begin(_Call(piece.index, piece.id, name, repeats=call if may_repeat else None))

    def _is_rest_of_name(self, call: _Call, name: str) -> bool:
        """A name comes in pieces only if the pieces make a tool's name."""
        longer = name if name.startswith(call.name) else call.name + name
        is_other_tool = call.name in self._tool_names and name in self._tool_names
        return not is_other_tool and any(tool.startswith(longer) for tool in self._tool_names)

    def _unnamed(self, piece: ChunkToolCall, text: str) -> _Call:
        """The call for a piece without a name. Its labels may be wrong, so an open call goes first."""
        call, last = self._labelled(piece), self._calls[-1] if self._calls else None
        if call and piece.id:  # some servers change the id within a call, but keep the index
            is_own = piece.id == call.id or (piece.index is not None and not call.is_whole)
            return call if is_own else self._begin(_Call(piece.index, piece.id))
        if call and not call.is_whole:
            return call
        if (
            last
            and not piece.id
            and not (last.is_whole and text.strip() and (piece.index or 0) > (last.index or 0))
        ):
            return last
        return self._begin(_Call(piece.index, piece.id))

    def _labelled(self, piece: ChunkToolCall) -> _Call | None:
        """The last call that has both of the piece's labels, or else its id, or else its index."""
        by_id = [call for call in self._calls if piece.id and call.id == piece.id]
        alike = [call for call in by_id or self._calls if piece.index in (None, call.index)]
        return next(reversed(alike or by_id), None)

    def _begin(self, call: _Call) -> _Call:
        if len(self._calls) == _MOST_CALLS:
            raise UpstreamError(f"it sent more than {_MOST_CALLS:,} tool calls")
        self._calls.append(call)
        return call

    def _settle_repeat(self, call: _Call, earlier: _Call) -> None:
        if not call.arguments or _decoded(call.arguments) in (_decoded(earlier.arguments), {}):
            return
        if call.must_repeat:
            raise UpstreamError("it sent two sets of arguments for one tool call")
        call.repeats = None


def _news_of(call: _Call) -> list[ReplyPart]:
    if not call.name:
        raise UpstreamError("it sent a tool call without a name")
    parts = [ReplyPart.new_call(call.name)] if call.sent is None else []
    text, call.sent = call.arguments[call.sent or 0 :], len(call.arguments)
    return [*parts, ReplyPart("call", text)] if text else parts


def _decoded(text: str) -> object:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return text
