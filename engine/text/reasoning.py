"""Ends a reply's reasoning once it has used up its budget of tokens."""

from collections.abc import Callable
from copy import copy
from itertools import takewhile

from saltgate.engine.sampling_params import ReasoningState
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.layout import ReasoningFormat
from saltgate.engine.text.patterns import SPACE, Spellings
from saltgate.engine.text.tokenizer import Tokenizer

_SPACE = SPACE.encode()


def state_in(layout: ReplyLayout) -> ReasoningState:
    """Where reasoning stands at the start of a chat's reply."""
    return "open" if layout.is_thinking else "possible" if layout.may_think else "over"


def state_after(prompt: list[int], tokenizer: Tokenizer) -> ReasoningState:
    """Where reasoning stands after a plain prompt. Only what follows its last control token counts."""
    backwards = list(takewhile(bool, map(tokenizer.visible_bytes, reversed(prompt))))
    text = b"".join(reversed(backwards))
    opening, closing = tokenizer.reasoning.opening.encode(), tokenizer.reasoning.closing.encode()
    return "open" if text.rfind(opening) > text.rfind(closing) else "possible"


class ReasoningBudget:
    """Follows one reply's reasoning by the rules of `ReplyReader`. `closing` are the end marker's tokens.

    Calls that begin with one of the `triggers` end it too, so that the marker is not forced into them.
    """

    def __init__(
        self,
        tokens: int,
        state: ReasoningState,
        markers: ReasoningFormat,
        closing: list[int],
        bytes_of: Callable[[int], bytes],
        triggers: Spellings = (),
    ) -> None:
        self._left = tokens
        self._state = state
        self._opening = markers.opening.encode()
        self._ends = [marker.encode() for marker in (markers.closing, *triggers)]
        self._closing = closing
        self._bytes_of = bytes_of
        self._recent = b""  # which may be the beginning of a marker

    def advance(self, token_id: int) -> None:
        text = self._recent + self._bytes_of(token_id)
        if self._state == "open":
            self._left -= 1
        elif self._state == "possible":
            text = text.lstrip(_SPACE)
            if text.startswith(self._opening):
                self._state = "open"
            elif not self._opening.startswith(text):
                self._state = "over"
        if any(end in text for end in self._ends):
            self._state = "over"
        self._recent = text[-max(map(len, [self._opening, *self._ends])) :]

    def forced_after(self, tokens: list[int], drafts: list[int]) -> int | None:
        """The end marker's next token, once the budget is used up. The model may have begun the marker."""
        if self._left > len(drafts) or self._state == "over":
            return None
        later, closing = copy(self), self._closing
        for draft in drafts:
            later.advance(draft)
        if later._left > 0 or later._state != "open":
            return None
        recent = tokens[-len(closing) :] + drafts
        written = (count for count in range(1, len(closing)) if recent[-count:] == closing[:count])
        return closing[max(written, default=0)]
