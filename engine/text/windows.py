"""Tokenizes a long text in overlapping windows, because `tokenizers` takes hundreds of bytes a character.

A window's tokens are wrong near its edges. So the next one begins well before its end, and takes over
between two tokens on which both agree.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

from saltgate.engine.errors import InvalidRequestError

WINDOW = 16_384  # characters

_WIDEST = 16 * WINDOW  # where no two agree, as in a run of accents that normalization reorders
_CUT_SLACK = 64  # tokens that cutting a text in the middle of a word may add
_LEAST_TOKEN_LENGTH = 64  # longer than a marker's placeholder
_TOKENS_IN_MARGIN = 4
_MOST_TOKENS_AT_ONCE = 65_536
_MOST_CHARACTERS_A_TOKEN = 6


class TooManyTokensError(Exception):
    """The text has more tokens than were allowed, and was not read to its end."""


class TokenRun(NamedTuple):
    """Successive tokens. `ends` has the character after each."""

    ids: list[int]
    ends: list[int]


class _Window(NamedTuple):
    start: int
    stop: int
    ids: list[int]
    ends: list[int]

    def index_at(self, character: int) -> int:
        """The index of the first token that ends at `character` or later."""
        return bisect_left(self.ends, character)

    def pair_at(self, character: int) -> TokenRun:
        """The first token that ends at `character` or later, and the one before it."""
        index = self.index_at(character)
        return TokenRun(self.ids[index - 1 : index + 1], self.ends[index - 1 : index + 1])


class WindowedEncoder:
    """Tokenizes without special tokens, by the batch calls of `inner`, which release the interpreter lock."""

    def __init__(self, inner: tokenizers.Tokenizer, longest_token: int) -> None:
        self._inner = inner
        self._longest_token = max(longest_token, _LEAST_TOKEN_LENGTH)
        self._margin = _TOKENS_IN_MARGIN * self._longest_token

    def ids(self, text: str, limit: int) -> list[int]:
        """The text's tokens, which may be a few more than `limit`. Beyond that, `TooManyTokensError`."""
        [head] = self._inner.encode_batch_fast([text[:WINDOW]], add_special_tokens=False)
        if len(text) <= WINDOW:
            return list(head.ids)
        check_count(len(head), limit)
        # Windows take twice the time, so a text that is likely to fit, and in little memory, is read whole.
        is_likely_to_fit = len(head) * len(text) / WINDOW <= min(limit, _MOST_TOKENS_AT_ONCE)
        if is_likely_to_fit and len(text) <= min(_WIDEST, _MOST_CHARACTERS_A_TOKEN * limit):
            [whole] = self._inner.encode_batch_fast([text], add_special_tokens=False)
            check_count(len(whole), limit)
            return list(whole.ids)
        return [token_id for run in self.runs(text, limit) for token_id in run.ids]

    def runs(self, text: str, limit: int) -> Iterator[TokenRun]:
        """Yields the text's tokens a window at a time. Raises `TooManyTokensError` well past `limit`."""
        window, first, count = self._read(text, 0, WINDOW), 0, 0
        while window.stop < len(text):
            check_count(count + len(window.ids) - first, limit)
            seam = window.stop - self._margin
            if following := self._following(text, window, seam):
                last = window.index_at(seam)
                yield TokenRun(window.ids[first:last], window.ends[first:last])
                window, first, count = following, following.index_at(seam), count + last - first
            elif window.stop - window.start >= _WIDEST:
                message = f"The prompt cannot be tokenized: it has no break in {_WIDEST:,} characters."
                raise InvalidRequestError(message, param="prompt")
            else:
                window = self._read(text, window.start, 2 * window.stop - window.start)
        yield TokenRun(window.ids[first:], window.ends[first:])

    def _following(self, text: str, window: _Window, seam: int) -> _Window | None:
        pair = window.pair_at(seam)
        if len(pair.ids) < 2 or (earliest := seam - self._margin) <= window.start:
            return None
        # In a long run of digits or of one character, only some starts fall into step with its tokens.
        aligned = window.ends[window.index_at(earliest)]
        for start in range(aligned, min(aligned + self._longest_token, seam)):
            if self._read(text, start, window.stop).pair_at(seam) == pair:
                following = self._read(text, start, start + WINDOW)
                return following if following.pair_at(seam) == pair else None
        return None

    def _read(self, text: str, start: int, stop: int) -> _Window:
        [encoding] = self._inner.encode_batch([text[start:stop]], add_special_tokens=False)
        return _Window(start, stop, encoding.ids, [start + end for _, end in encoding.offsets])


def check_count(count: int, limit: int) -> None:
    if count > limit + _CUT_SLACK:
        raise TooManyTokensError
