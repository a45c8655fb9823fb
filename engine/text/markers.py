"""Keeps a model's turn markers apart from the same characters in somebody's message."""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, groupby, islice

_SLICE = 1 << 16  # characters in one search, which holds the interpreter lock
_WHOLE = 4 * _SLICE  # a text that is still split in one call


class MarkerEscaper:
    """Can `apply` placeholders that nobody can guess in place of markers, and `undo` that.

    A placeholder is the `stem`, a number and an "x": only what every template filter leaves as it is.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self.stem = f"x{secrets.token_hex(12)}n"
        self.placeholders = {marker: f"{self.stem}{index}x" for index, marker in enumerate(markers)}
        self.apply = _Swap(self.placeholders, {marker[:1] for marker in self.placeholders})
        self.undo = _Swap({one: marker for marker, one in self.placeholders.items()}, {self.stem})


class _Swap:
    """All that it replaces begins with one of `beginnings`, which are much quicker to look for."""

    def __init__(self, replacements: Mapping[str, str], beginnings: Collection[str]) -> None:
        self._replacements = replacements
        self._beginnings = beginnings
        self._pattern = re.compile(f"({_any_of(replacements)})" if replacements else r"(?!)")
        self._longest = max(map(len, replacements), default=0)

    def may_change(self, text: str) -> bool:
        for beginning in self._beginnings:  # noqa: SIM110  (a generator would take longer than the search)
            if beginning in text:
                return True
        return False

    def __call__(self, text: str) -> str:
        if not self.may_change(text):
            return text
        if len(text) <= _WHOLE:
            pieces = self._pattern.split(text)
            pieces[1::2] = map(self._replacements.__getitem__, pieces[1::2])
            return "".join(pieces)
        pieces, position = [], 0
        for found in self._matches(text):
            pieces += text[position : found.start()], self._replacements[found[0]]
            position = found.end()
        return "".join([*pieces, text[position:]])

    def occurs_over(self, most: int, texts: Iterable[str]) -> bool:
        found = chain.from_iterable(map(self._matches, filter(self.may_change, texts)))
        return any(islice(found, most, None))

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        position = 0
        while position < len(text):
            stop = position + _SLICE
            found = self._pattern.search(text, position, stop + self._longest)
            if found and found.start() < stop:
                yield found
                stop = found.end()
            position = stop


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of `words` that fits. It is a tree, as a model may have a thousand."""
    groups = groupby(sorted(filter(None, words)), lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    if branches and "" in words:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
