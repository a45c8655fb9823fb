"""Drafts from text that was seen before: what followed the longest match of the sequence's last tokens?"""

from collections import Counter, OrderedDict
from weakref import WeakKeyDictionary

import numpy as np

from saltgate.engine.scheduler.sequence import DraftToken, Sequence
from saltgate.engine.speculation.drafter import Drafter
from saltgate.engine.speculation.growing_text import GrowingText, Places, Text

SEPARATOR = -1
TOKENS_FOR_A_SALT = 2**16
TOKENS_FOR_AN_OWNER = 2**17
MOST_SALTS_FOR_AN_OWNER = 256
MOST_OWNERS = 64

_Match = tuple[int, list[int]]
"""The length of a match, and the token after each match of that length, the latest first."""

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
        self._texts: WeakKeyDictionary[Sequence, GrowingText] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence], spare_rows: float) -> list[DraftToken | None]:
        return [self._propose(sequence) for sequence in sequences]

    def _matches(self, sequence: Sequence, backwards: Text) -> list[_Match]:
        """The longest match in each text, the likeliest source first."""
        if (own := self._texts.get(sequence)) is None:
            own = self._texts[sequence] = GrowingText()
        own.catch_up(sequence.tokens)
        return [_followers(own.tokens, own.ends_of(backwards), backwards)]

    def _propose(self, sequence: Sequence) -> DraftToken | None:
        latest = [*sequence.tokens[-len(_CONFIDENCES) :], *sequence.draft_ids]
        found = self._matches(sequence, np.array(latest[::-1][: len(_CONFIDENCES)], np.int32))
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

    def _matches(self, sequence: Sequence, backwards: Text) -> list[_Match]:
        earlier = self._history.of(sequence.scheduling.owner, sequence.salt)
        ends = np.flatnonzero(earlier[:-1] == backwards[0])
        return [*super()._matches(sequence, backwards), _followers(earlier, ends, backwards)]


def _followers(text: Text, ends: Places, backwards: Text) -> _Match:
    """The longest match among those that end at the ascending `ends`, where the last token matches."""
    matched = 1
    while len(ends) > _MOST_CANDIDATES and matched < len(backwards):
        if not len(longer := ends[text.take(ends - matched, mode="clip") == backwards[matched]]):
            break
        ends, matched = longer, matched + 1
    if not len(ends := ends[: -_MOST_CANDIDATES - 1 : -1]):
        return 0, []
    before = text.take(ends[:, None] - np.arange(len(backwards)), mode="clip")
    lengths = (before == backwards).cumprod(1).sum(1)
    return int(longest := lengths.max()), text[ends[lengths == longest] + 1].tolist()
