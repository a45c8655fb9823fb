"""Splits a reply in Harmony into its parts as it arrives."""

import re
from collections.abc import Callable, Iterable

from saltgate.engine.text.chat import Tool
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.harmony import ANALYSIS, CHANNEL, END, MESSAGE, START
from saltgate.engine.text.layout import NAME_ENDS
from saltgate.engine.text.parts import PartKind, ReplyPart
from saltgate.engine.text.reader import ReplyReader

_BETWEEN_MESSAGES = "\n\n"
_HEADER_STARTS = CHANNEL, " to=", START
_RECIPIENT = re.compile(rf" to=(functions\.)?([^{NAME_ENDS}]+)")


class ChannelReader(ReplyReader):
    """Without a grammar, messages may come in any number and order.

    Analysis is reasoning, and so is a message to a tool that was not offered, such as the browser that the
    model was trained with. Any other that is not a call is text.
    """

    _last_kind: PartKind | None = None

    def _first_state(self) -> Callable[[], bool]:
        return self._text if self.layout.is_answering else self._header

    def _header(self) -> bool:
        if not self._unread.startswith(_HEADER_STARTS):
            is_begun = any(start.startswith(self._unread) for start in _HEADER_STARTS)
            return not is_begun and self._go(self._text)
        header, found, body = self._unread.partition(MESSAGE)
        recipient = _RECIPIENT.search(header)
        self.is_in_call = bool(recipient)
        if not found:
            return False
        self._unread = body
        if recipient and recipient[1] and recipient[2] in self._tools:
            return self._begin_call(recipient[2])
        self.is_in_call = False
        is_addressed = recipient and recipient[2] != "assistant"
        kind: PartKind = "reasoning" if is_addressed or ANALYSIS in header else "text"
        if kind == self._last_kind:
            self._parts.append(ReplyPart(kind, _BETWEEN_MESSAGES))
        self._last_kind = kind
        return self._go(self._reasoning if kind == "reasoning" else self._text)

    def _reasoning(self) -> bool:
        return bool(self._pass_on_until([END], "reasoning")) and self._go(self._header)

    def _text(self) -> bool:
        """A JSON answer is the last message, and may quote the marker."""
        may_call = self.layout.is_answering and self._tools
        end = [] if self._is_json and not may_call else [END]
        return bool(self._pass_on_until(end, "text")) and self._go(self._header)


def reader_for(layout: ReplyLayout, tools: Iterable[Tool] = (), *, is_json: bool = False) -> ReplyReader:
    return (ChannelReader if layout.has_channels else ReplyReader)(layout, tools, is_json=is_json)
