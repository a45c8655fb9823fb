"""Drafts from text that was seen before: what followed the longest match of the sequence's last tokens?"""

from array import array
from collections import Counter, OrderedDict
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from saltgate.engine.scheduler.sequence import DraftToken, Sequence
from saltgate.engine.speculation.drafter import Drafter

SEPARATOR = -1
TOKENS_FOR_A_SALT = 2**16
TOKENS_FOR_AN_OWNER = 2**17
MOST_SALTS_FOR_AN_OWNER = 256
MOST_OWNERS = 64

Text = NDArray[np.int32]

_NOTHING: Text = np.empty(0, np.int32)
# By the length of the match. Each sequence's own acceptance corrects it.
_CONFIDENCES = (0.15, 0.35, 0.5, 0.6, 0.68, 0.74, 0.79, 0.83, 0.86, 0.88, 0.9, 0.92)
_MOST_CANDIDATES = 64
_PROMPT_TAIL = 64  # kept with a reply, so that its first words can be drafted too


class ReplyHistory:
    """Each salt's latest replies, in 32 MiB at most. An owner that sends more displaces only its own."""

    def __init__(self) -> None:
        self._owners: OrderedDict[str, OrderedDict[bytes, Text]] = OrderedDict()  # the least recent first

    def of(self, owner: str, salt: bytes) -> Text:
        return self._owners[owner].get(salt, _NOTHING) if owner in self._owners else _NOTHING

    def add(self, owner: str, salt: bytes, tokens: list[int]) -> None:
        salts = self._owners[owner] = self._owners.pop(owner, OrderedDict())
        joined = np.concatenate([salts.pop(salt, _NOTHING), np.array([*tokens, SEPARATOR], np.int32)])
        salts[salt] = joined[-TOKENS_FOR_A_SALT:].copy()
        while len(salts) > MOST_SALTS_FOR_AN_OWNER or sum(map(len, salts.values())) > TOKENS_FOR_AN_OWNER:
            salts.popitem(last=False)
        if len(self._owners) > MOST_OWNERS:
            self._owners.popitem(last=False)

    def forget(self, owner: str) -> None:
        self._owners.pop(owner, None)


class NgramDrafter(Drafter):
    """Drafts from the request's own prompt and reply."""

    description = "n-gram speculation"
    usual_confidence = 0.5

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[Sequence, array[int]] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence], spare_rows: float) -> list[DraftToken | None]:
        return [self._propose(sequence) for sequence in sequences]

    def _texts(self, sequence: Sequence) -> list[Text]:
        """The texts to search, the likeliest source first."""
        copy = self._copies.setdefault(sequence, array("i"))
        copy.extend(sequence.tokens[len(copy) :])
        return [np.array(copy, np.int32)]

    def _propose(self, sequence: Sequence) -> DraftToken | None:
        latest = [*sequence.tokens[-len(_CONFIDENCES) :], *(draft.token_id for draft in sequence.drafts)]
        backwards = np.array(latest[::-1][: len(_CONFIDENCES)], np.int32)
        found = [_followers(text, backwards) for text in self._texts(sequence)]
        longest = max(length for length, _ in found)
        votes = Counter(token for length, tokens in found if length == longest for token in tokens)
        if not votes:
            return None
        [(token, count)] = votes.most_common(1)
        confidence = _CONFIDENCES[longest - 1] * count / votes.total()
        return None if token == SEPARATOR else DraftToken(token, confidence)


class SuffixDrafter(NgramDrafter):
    """Drafts from the request itself, and from earlier replies under the same salt."""

    description = "suffix speculation"

    def __init__(self) -> None:
        super().__init__()
        self._history = ReplyHistory()

    def finished(self, sequence: Sequence) -> None:
        if sequence.output_length > 1:
            tokens = sequence.tokens[max(0, sequence.prompt_length - _PROMPT_TAIL) :]
            self._history.add(sequence.scheduling.owner, sequence.salt, tokens)

    def forget(self, owner: str) -> None:
        self._history.forget(owner)

    def _texts(self, sequence: Sequence) -> list[Text]:
        return [*super()._texts(sequence), self._history.of(sequence.scheduling.owner, sequence.salt)]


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
