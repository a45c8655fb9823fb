"""Splits a reply's text into its parts as it arrives. How it was cut into pieces makes no difference."""

import re
from collections.abc import Callable, Iterable

from saltgate.engine.text.arguments import JsonArguments, TaggedArguments, without_start_of
from saltgate.engine.text.chat import Tool
from saltgate.engine.text.layout import END_THINK, SPACE, THINK, ReplyLayout, pattern_of
from saltgate.engine.text.parameters import Parameters
from saltgate.engine.text.parts import PartKind, ReplyPart


class ReplyReader:
    """Parses one reply. It repairs no calls, because a grammar has held them to their format.

    A reply that `is_json` unless it is calls has them at its start, or nowhere. Each state takes what it can
    from the unread text, and returns whether the next state should go on.
    """

    def __init__(self, layout: ReplyLayout, tools: Iterable[Tool] = (), *, is_json: bool = False) -> None:
        self.layout = layout
        self.whole_calls = 0
        self.is_in_call = False
        self.reasoning_tokens = 0
        self._format = layout.calls
        self._tools = {tool.name: tool for tool in tools}
        self._is_json = is_json
        self._unread = ""
        self._parts: list[ReplyPart] = []
        self._is_last = False
        self._skips_space = layout.is_thinking
        self._arguments: JsonArguments | TaggedArguments = JsonArguments()
        self._state: Callable[[], bool] = (
            self._reasoning if layout.is_thinking else self._opening if layout.may_think else self._answer
        )

    def read(self, text: str, tokens: int, *, is_last: bool) -> list[ReplyPart]:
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
        calls, start = self._format, self._unread.lstrip(SPACE)
        if self._tools and not calls.needs_trigger:
            heads = tuple(head for name in self._tools for head in calls.heads_for(name))
            if start.startswith(heads):
                self._unread = start
                return self._go(self._head)
            if self._may_become(start, heads):
                return False
        if self._tools and self._is_json and not start.startswith(calls.trigger):
            if self._may_become(start, [calls.trigger]):
                return False
            self._tools = {}
        return self._go(self._text)

    def _text(self) -> bool:
        trigger = self._format.trigger if self._tools else ""
        return self._pass_on_until(trigger, "text") and self._go(self._first_call)

    def _first_call(self) -> bool:
        self.is_in_call = True
        return bool(self._take(pattern_of(self._format.openings))) and self._go(self._head)

    def _head(self) -> bool:
        self.is_in_call = True
        if not (head := self._take(self._format.head_pattern())):
            return False
        tool = self._tools[head[1]]
        self._parts.append(ReplyPart.new_call(tool.name))
        has_tags = self._format.has_tags
        self._arguments = TaggedArguments(Parameters(tool.parameters)) if has_tags else JsonArguments()
        return self._go(self._call)

    def _call(self) -> bool:
        arguments, self._unread = self._arguments.read(self._unread)
        if arguments:
            self._parts.append(ReplyPart("call", arguments))
        if not self._arguments.are_whole:
            return False
        self.whole_calls, self.is_in_call = self.whole_calls + 1, False
        return self._go(self._between_calls)

    def _between_calls(self) -> bool:
        tails, separator = self._format.tails, self._format.separator
        has_another = separator and self._take(pattern_of(tails) + re.escape(separator))
        return bool(has_another) and self._go(self._head)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.match(pattern, self._unread):
            self._unread = self._unread[found.end() :]
        return found

    def _pass_on_until(self, marker: str, kind: PartKind) -> bool:
        """Emits text up to `marker`, less the space before it, and returns whether the marker came."""
        if self._skips_space:
            self._unread = self._unread.lstrip(SPACE)
            self._skips_space = not self._unread
        before, found, after = self._unread.partition(marker) if marker else (self._unread, "", "")
        if marker and not found and not self._is_last:
            before = without_start_of(marker, before)
        self._pass_on(kind, len(before.rstrip(SPACE) if found or (marker and not self._is_last) else before))
        if found:
            self._unread = after
        return bool(found)

    def _pass_on(self, kind: PartKind, length: int) -> None:
        if length:
            self._parts.append(ReplyPart(kind, self._unread[:length]))
            self._unread = self._unread[length:]

    def _may_become(self, start: str, markers: Iterable[str]) -> bool:
        return not self._is_last and any(marker.startswith(start) for marker in markers)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True
