"""Drafts from text that was seen before: what followed the longest match of the sequence's last tokens?"""

from array import array
from collections import Counter
from weakref import WeakKeyDictionary

import numpy as np

from engine.scheduler.sequence import Guess, Sequence
from engine.speculation.drafter import Drafter
from engine.speculation.history import SEPARATOR, History, Text

# By the length of the match. Each sequence's own acceptance corrects it.
_CONFIDENCES = (0.15, 0.35, 0.5, 0.6, 0.68, 0.74, 0.79, 0.83, 0.86, 0.88, 0.9, 0.92)
_MOST_CANDIDATES = 64
_PROMPT_TAIL = 64  # kept with a reply, so that its first words can be guessed too


class NgramDrafter(Drafter):
    """Looks in the request itself."""

    description = "n-gram speculation"
    usual_confidence = 0.5

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[Sequence, array[int]] = WeakKeyDictionary()

    def guess(self, sequences: list[Sequence], spare_rows: float) -> list[Guess | None]:
        return [self._guess(sequence) for sequence in sequences]

    def _texts(self, sequence: Sequence) -> list[Text]:
        """The likeliest source first."""
        copy = self._copies.setdefault(sequence, array("i"))
        copy.extend(sequence.tokens[len(copy) :])
        return [np.array(copy, np.int32)]

    def _guess(self, sequence: Sequence) -> Guess | None:
        latest = [*sequence.tokens[-len(_CONFIDENCES) :], *(guess.token_id for guess in sequence.drafts)]
        backwards = np.array(latest[::-1][: len(_CONFIDENCES)], np.int32)
        found = [_followers(text, backwards) for text in self._texts(sequence)]
        longest = max(length for length, _ in found)
        votes = Counter(token for length, tokens in found if length == longest for token in tokens)
        if not votes:
            return None
        [(token, count)] = votes.most_common(1)
        return None if token == SEPARATOR else Guess(token, _CONFIDENCES[longest - 1] * count / votes.total())


class SuffixDrafter(NgramDrafter):
    """Looks in the same salt's earlier replies as well."""

    description = "suffix speculation"

    def __init__(self) -> None:
        super().__init__()
        self._history = History()

    def finished(self, sequence: Sequence) -> None:
        if sequence.output_length > 1:
            tokens = sequence.tokens[max(0, sequence.prompt_length - _PROMPT_TAIL) :]
            self._history.add(sequence.standing.owner, sequence.salt, tokens)

    def forget(self, owner: str) -> None:
        self._history.forget(owner)

    def _texts(self, sequence: Sequence) -> list[Text]:
        return [*super()._texts(sequence), self._history.of(sequence.standing.owner, sequence.salt)]


def _followers(text: Text, backwards: Text) -> tuple[int, list[int]]:
    """The length of the longest match, and the token after each match of that length, the latest first."""
    ends, matched = np.flatnonzero(text[:-1] == backwards[0]), 1
    while len(ends) > _MOST_CANDIDATES and matched < len(backwards):
        if not len(longer := ends[text.take(ends - matched, mode="clip") == backwards[matched]]):
            break
        ends, matched = longer, matched + 1
    if not len(ends := ends[: -_MOST_CANDIDATES - 1 : -1]):
        return 0, []
    before = text.take(ends[:, None] - np.arange(len(backwards)), mode="clip")
    lengths = (before == backwards).cumprod(1).sum(1)
    return int(longest := lengths.max()), text[ends[lengths == longest] + 1].tolist()
