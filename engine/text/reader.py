"""Splits a reply's text into its parts as it arrives. How it was cut into pieces makes no difference."""

import re
from collections.abc import Callable, Collection, Iterable

from saltgate.engine.text.chat import Tool
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.json_arguments import JsonArguments
from saltgate.engine.text.layout import NAME_ENDS
from saltgate.engine.text.notations import Notation, QuoteNotation, TagNotation
from saltgate.engine.text.parameters import Parameters
from saltgate.engine.text.parts import PartKind, ReplyPart
from saltgate.engine.text.patterns import SPACE, pattern_of, without_start_of
from saltgate.engine.text.quoted_arguments import QuotedArguments
from saltgate.engine.text.tagged_arguments import TaggedArguments

ArgumentReader = JsonArguments | TaggedArguments | QuotedArguments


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
        self._skips_space = layout.is_thinking or layout.has_thought
        self._arguments: ArgumentReader = JsonArguments()
        self._state = self._first_state()
        self._passing: PartKind | None = None  # set while it only looks for a marker, with nothing unread
        self._marker_starts: set[str] = set()

    def read(self, text: str, tokens: int, *, is_last: bool) -> list[ReplyPart]:
        """The parts that are certain once `text`, which took `tokens` tokens, has come."""
        kind, starts = self._passing, self._marker_starts
        if kind and text and (not starts or (text[-1] not in SPACE and starts.isdisjoint(text))):
            # As with most tokens, no marker can begin in it or take its last space.
            self.reasoning_tokens += tokens if kind == "reasoning" else 0
            return [ReplyPart(kind, text)]
        self._unread += text
        self._is_last, self._parts, self._passing = is_last, [], None
        was_reasoning = self._state == self._reasoning
        while self._state():
            pass
        if was_reasoning or self._state == self._reasoning:
            self.reasoning_tokens += tokens
        return self._parts

    def _first_state(self) -> Callable[[], bool]:
        layout = self.layout
        return self._reasoning if layout.is_thinking else self._opening if layout.may_think else self._answer

    def _opening(self) -> bool:
        start, opening = self._unread.lstrip(SPACE), self.layout.reasoning.opening
        if start.startswith(opening):
            self._unread, self._skips_space = start.removeprefix(opening), True
            return self._go(self._reasoning)
        return not self._may_become(start, [opening]) and self._go(self._answer)

    def _reasoning(self) -> bool:
        triggers = self._format.triggers_in_reasoning if self._tools else ()
        found = self._pass_on_until([self.layout.reasoning.closing, *triggers], "reasoning")
        if not found:
            return False
        if found in triggers:
            return self._go(self._first_call)
        self._skips_space = True
        return self._go(self._answer if self._is_json else self._after_reasoning)

    def _after_reasoning(self) -> bool:
        """SmolLM3 may close its reasoning twice."""
        start, closing = self._unread.lstrip(SPACE), self.layout.reasoning.closing
        if start.startswith(closing):
            self._unread = start.removeprefix(closing)
            return True
        return not self._may_become(start, [closing]) and self._go(self._answer)

    def _answer(self) -> bool:
        calls, start = self._format, self._unread.lstrip(SPACE)
        if self._tools and not calls.needs_trigger:
            heads = tuple(head for name in self._tools for head in calls.heads_for(name))
            if start.startswith(heads):
                self._unread = start
                return self._go(self._head)
            if self._may_become(start, heads):
                return False
        if self._tools and self._is_json and not start.startswith(calls.triggers):
            if self._may_become(start, calls.triggers):
                return False
            self._tools = {}
        return self._go(self._text)

    def _text(self) -> bool:
        triggers = self._format.triggers if self._tools else ()
        reasoning = self.layout.reasoning
        again = (reasoning.opening, reasoning.closing) if reasoning.recurs and not self._is_json else ()
        found = self._pass_on_until([*triggers, *again], "text")
        if found == reasoning.opening:
            self._skips_space = True
            return self._go(self._reasoning)
        return bool(found) and self._go(self._first_call if found in triggers else self._text)

    def _first_call(self) -> bool:
        self.is_in_call = True
        return bool(self._take(pattern_of(self._format.openings))) and self._go(self._head)

    def _head(self) -> bool:
        self.is_in_call = True
        # Where nothing marks the end of a name, it may yet grow until the arguments begin.
        ending = "" if any(self._format.after_name) else f"(?=[{NAME_ENDS}])"
        head = self._take(self._format.head_pattern() + ending)
        return head is not None and self._begin_call(head[1])

    def _begin_call(self, name: str) -> bool:
        self._parts.append(ReplyPart.new_call(name))
        self._arguments = _argument_reader(self._format.notation, self._tools[name])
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
        if separator is None:
            return False
        # Without a separator, only a head tells another call from the closing.
        another = re.escape(separator) or f"(?={pattern_of(self._format.before_name)})"
        return bool(self._take(pattern_of(tails) + another)) and self._go(self._head)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.match(pattern, self._unread):
            self._unread = self._unread[found.end() :]
        return found

    def _pass_on_until(self, markers: Collection[str], kind: PartKind) -> str:
        """Emits text up to the first of the `markers`, less the space before it. Returns it, if it came."""
        if self._skips_space:
            self._unread = self._unread.lstrip(SPACE)
            self._skips_space = not self._unread
        splits = (self._unread.partition(marker) for marker in markers)
        before, found, after = min(splits, key=lambda split: len(split[0]), default=(self._unread, "", ""))
        may_come = markers and not found and not self._is_last
        if may_come:
            before = min(without_start_of(marker, before) for marker in markers)
        self._pass_on(kind, len(before.rstrip(SPACE) if found or may_come else before))
        if found:
            self._unread = after
        elif not (self._unread or self._skips_space):
            self._passing, self._marker_starts = kind, {marker[0] for marker in markers}
        return found

    def _pass_on(self, kind: PartKind, length: int) -> None:
        if length:
            self._parts.append(ReplyPart(kind, self._unread[:length]))
            self._unread = self._unread[length:]

    def _may_become(self, start: str, markers: Iterable[str]) -> bool:
        return not self._is_last and any(marker.startswith(start) for marker in markers)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True


def _argument_reader(notation: Notation, tool: Tool) -> ArgumentReader:
    match notation:
        case TagNotation():
            return TaggedArguments(notation, Parameters(tool.parameters))
        case QuoteNotation():
            return QuotedArguments(notation)
    return JsonArguments()
