"""Ends a reply's reasoning once it has used up its budget of tokens."""

from itertools import takewhile

from saltgate.engine.sampling_params import ReasoningState
from saltgate.engine.text.layout import END_THINK, SPACE, THINK, ReplyLayout
from saltgate.engine.text.tokenizer import Tokenizer

_OPENING, _CLOSING, _SPACE = THINK.encode(), END_THINK.encode(), SPACE.encode()


def state_in(layout: ReplyLayout) -> ReasoningState:
    """Where reasoning stands at the start of a chat's reply."""
    return "open" if layout.is_thinking else "possible" if layout.may_think else "over"


def state_after(prompt: list[int], tokenizer: Tokenizer) -> ReasoningState:
    """Where reasoning stands after a plain prompt. Only what follows its last control token counts."""
    backwards = list(takewhile(bool, map(tokenizer.visible_bytes, reversed(prompt))))
    text = b"".join(reversed(backwards))
    return "open" if text.rfind(_OPENING) > text.rfind(_CLOSING) else "possible"


class ReasoningBudget:
    """Follows one reply's reasoning by the rules of `ReplyReader`. `closing` are the end marker's tokens."""

    def __init__(self, tokens: int, state: ReasoningState, closing: list[int]) -> None:
        self._left = tokens
        self._state = state
        self._closing = closing
        self._recent = b""  # which may be the beginning of a marker

    @property
    def is_near_its_end(self) -> bool:
        """Whether one more token could use it up."""
        return self._left <= 1 and self._state != "over"

    def advance(self, token: bytes) -> None:
        """Takes the bytes of the reply's next token."""
        text = self._recent + token
        if self._state == "open":
            self._left -= 1
        elif self._state == "possible":
            text = text.lstrip(_SPACE)
            if text.startswith(_OPENING):
                self._state = "open"
            elif not _OPENING.startswith(text):
                self._state = "over"
        if _CLOSING in text:
            self._state = "over"
        self._recent = text[-len(_CLOSING) :]

    def forced_after(self, tokens: list[int]) -> int | None:
        """The end marker's next token, once the budget is used up. The model may have begun the marker."""
        if self._left > 0 or self._state != "open":
            return None
        closing = self._closing
        written = (count for count in range(1, len(closing)) if tokens[-count:] == closing[:count])
        return closing[max(written, default=0)]
