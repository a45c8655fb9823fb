"""Splits a reply's text into its parts as it arrives. How it was cut into pieces makes no difference."""

from collections.abc import Callable, Iterable

from engine.text.layout import END_THINK, SPACE, THINK, ReplyLayout
from engine.text.parts import Part, PartKind


class ReplyReader:
    """Calls are exactly as their format has them, because a grammar saw to that.

    Each state takes what it can from the unread text, and returns whether the next state should go on.
    """

    def __init__(self, layout: ReplyLayout, tool_names: Iterable[str] = ()) -> None:
        self.whole_calls = 0
        self.is_in_call = False
        self.reasoning_tokens = 0
        self._format = layout.calls
        self._names = {layout.calls.head_for(name): name for name in tool_names}
        self._unread = ""
        self._parts: list[Part] = []
        self._is_last = False
        self._skips_space = layout.is_thinking
        self._arguments = _JsonEnd()
        self._state: Callable[[], bool] = (
            self._reasoning if layout.is_thinking else self._opening if layout.may_think else self._answer
        )

    def read(self, text: str, tokens: int, *, is_last: bool) -> list[Part]:
        """The parts that are certain once `text`, which took `tokens` tokens, has come."""
        self._unread += text
        self._is_last, self._parts = is_last, []
        was_reasoning = self._state == self._reasoning
        while self._state():
            pass
        if was_reasoning or self._state == self._reasoning:
            self.reasoning_tokens += tokens
        return self._parts

    def _opening(self) -> bool:
        start = self._unread.lstrip(SPACE)
        if start.startswith(THINK):
            self._unread, self._skips_space = start.removeprefix(THINK), True
            return self._go(self._reasoning)
        return not self._may_become(start, [THINK]) and self._go(self._answer)

    def _reasoning(self) -> bool:
        if not self._pass_on_until(END_THINK, "reasoning"):
            return False
        self._skips_space = True
        return self._go(self._answer)

    def _answer(self) -> bool:
        if self._names and not self._format.trigger:
            start = self._unread.lstrip(SPACE)
            if start.startswith(tuple(self._names)):
                self._unread = start
                return self._go(self._head)
            if self._may_become(start, self._names):
                return False
        return self._go(self._text)

    def _text(self) -> bool:
        return self._pass_on_until(self._format.trigger if self._names else "", "text") and self._go(
            self._head
        )

    def _head(self) -> bool:
        self.is_in_call = True
        if not (head := next(filter(self._unread.startswith, self._names), None)):
            return False
        self._parts.append(Part.new_call(self._names[head]))
        self._unread, self._arguments = self._unread.removeprefix(head), _JsonEnd()
        return self._go(self._call)

    def _call(self) -> bool:
        end = self._arguments.find_in(self._unread)
        self._pass_on("call", len(self._unread) if end is None else end)
        if end is None:
            return False
        self.whole_calls, self.is_in_call = self.whole_calls + 1, False
        return self._go(self._between_calls)

    def _between_calls(self) -> bool:
        if not self._format.trigger or self._format.trigger not in self._unread:
            return False
        self._unread = self._unread.partition(self._format.trigger)[2]
        return self._go(self._head)

    def _pass_on_until(self, marker: str, kind: PartKind) -> bool:
        """Whether `marker` came. The space before it is left out, so space is held back like its start."""
        if self._skips_space:
            self._unread = self._unread.lstrip(SPACE)
            self._skips_space = not self._unread
        before, found, after = self._unread.partition(marker) if marker else (self._unread, "", "")
        if marker and not found and not self._is_last:
            begun = next((size for size in range(len(marker), 0, -1) if before.endswith(marker[:size])), 0)
            before = before[: len(before) - begun]
        self._pass_on(kind, len(before.rstrip(SPACE) if found or (marker and not self._is_last) else before))
        if found:
            self._unread = after
        return bool(found)

    def _pass_on(self, kind: PartKind, length: int) -> None:
        if length:
            self._parts.append(Part(kind, self._unread[:length]))
            self._unread = self._unread[length:]

    def _may_become(self, start: str, markers: Iterable[str]) -> bool:
        return not self._is_last and any(marker.startswith(start) for marker in markers)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True


class _JsonEnd:
    """Finds where a JSON object ends, given its text in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._is_escaped = False

    def find_in(self, piece: str) -> int | None:
        for index, character in enumerate(piece):
            if self._is_escaped:
                self._is_escaped = False
            elif character == "\\":
                self._is_escaped = True
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None
