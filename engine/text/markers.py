"""Keeps a model's turn markers apart from the same characters in somebody's message."""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby

_SLICE = 1 << 16  # characters in one search, which holds the interpreter lock


class MarkerEscaper:
    """Can `apply` placeholders that nobody can guess in place of markers, and `undo` that."""

    def __init__(self, markers: Iterable[str]) -> None:
        nonce = secrets.token_hex(12)
        # Letters and digits only, which every template filter leaves as they are.
        self.placeholders = {marker: f"x{nonce}n{index}x" for index, marker in enumerate(markers)}
        self.apply = _Swap(self.placeholders)
        self.undo = _Swap({placeholder: marker for marker, placeholder in self.placeholders.items()})


class _Swap:
    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements
        self._pattern = re.compile(_any_of(replacements) if replacements else r"(?!)")
        self._longest = max(map(len, replacements), default=0)

    def __call__(self, text: str) -> str:
        pieces: list[str] = []
        position = 0
        for found in self.matches(text):
            pieces += text[position : found.start()], self._replacements[found[0]]
            position = found.end()
        return "".join([*pieces, text[position:]])

    def matches(self, text: str) -> Iterator[re.Match[str]]:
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
