"""A sequence's tokens, kept so that the work of a search does not grow with their number."""

import numpy as np
from numpy.typing import NDArray

Text = NDArray[np.int32]
Places = NDArray[np.intp]

MOST_SCANNED = 8192
_KEY_TOKENS = 3
_TOKEN_BITS = 21
_MOST_FROM_INDEX = 256


class GrowingText:
    """Scans its latest tokens. Earlier places are indexed: sorted by their last three tokens, backwards."""

    def __init__(self) -> None:
        self.tokens = self._buffer = np.empty(0, np.int32)
        self._keys = np.empty(0, np.int64)
        self._places: Places = np.empty(0, np.intp)

    def catch_up(self, tokens: list[int]) -> None:
        """Takes in the end of `tokens`, which may only have grown since last time."""
        known, length = len(self.tokens), len(tokens)
        if length == known:
            return
        if length > len(self._buffer):
            self._buffer = np.resize(self._buffer, length + MOST_SCANNED)
        self._buffer[known:length] = tokens[known:]
        self.tokens = self._buffer[:length]
        if length - len(self._keys) > MOST_SCANNED:
            self._index(self.tokens[:-1].astype(np.int64))

    def ends_of(self, backwards: Text) -> Places:
        """Ascending places before the last that have the first of `backwards`. The best matches are there."""
        if not (indexed := len(self._keys)):
            return np.flatnonzero(self.tokens[:-1] == backwards[0])
        scanned = np.flatnonzero(self.tokens[indexed:-1] == backwards[0]) + indexed
        return np.concatenate([self._look_up(backwards[:_KEY_TOKENS].tolist()), scanned])

    def _index(self, tokens: NDArray[np.int64]) -> None:
        keys = np.zeros_like(tokens)
        for age in range(_KEY_TOKENS):
            keys = keys << _TOKEN_BITS | tokens.take(np.arange(len(tokens)) - age, mode="clip")
        self._places = keys.argsort(kind="stable")
        self._keys = keys[self._places]

    def _look_up(self, backwards: list[int]) -> Places:
        """Some of the indexed places that match the most of these tokens."""
        found, key = self._places[:0], 0
        for age, token in enumerate(backwards, 1):
            shift = _TOKEN_BITS * (_KEY_TOKENS - age)
            key |= token << shift
            start, stop = self._keys.searchsorted([key - 1, key + (1 << shift) - 1], side="right")
            if start == stop:
                break
            found = self._places[max(start, stop - _MOST_FROM_INDEX) : stop]
        return np.sort(found)
