"""Tokenizes only those parts of a prompt that have not been seen before.

`tokenizers` cuts a text at its added tokens before it does anything else, and then treats each piece by
itself. So the tokens from one turn marker to the next depend on nothing but those two and the text between.
A segment is tokenized with both in place, which gives it the same prefix space and the same stripping as it
has in the whole, and it is remembered under exactly those characters.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, groupby
from typing import NamedTuple, Protocol, Self

import tokenizers

from saltgate.engine.text.windows import WINDOW, WindowedEncoder, check_count

_TOKEN_BYTES = array("I").itemsize


class Memory(Protocol):
    """Results of earlier work, by their `kind` and by what they were made from. It may forget any."""

    def get(self, kind: str, source: str | bytes) -> bytes | None: ...
    def put(self, kind: str, source: str | bytes, result: bytes) -> None: ...


class _NoMemory:
    def get(self, kind: str, source: str | bytes) -> None:
        pass

    def put(self, kind: str, source: str | bytes, result: bytes) -> None:
        pass


NO_MEMORY: Memory = _NoMemory()


class Separators(NamedTuple):
    """The placeholders at which a text may be cut, with their ids. All begin with the secret `stem`."""

    stem: str
    ids: Mapping[str, int]

    @classmethod
    def among(cls, added: Mapping[int, tokenizers.AddedToken], stem: str) -> Self:
        """Those that are tokens wherever they stand.

        One that is normalized is looked for only after the text around it has been, and a single word depends
        on its neighbours. Another token that ends as placeholders begin could take a part of any.
        """
        own = {at: one for at, one in added.items() if one.content.startswith(stem)}
        beginnings = tuple(accumulate(stem))
        if any(one.content.endswith(beginnings) for at, one in added.items() if at not in own):
            return cls(stem, {})
        return cls(
            stem, {one.content: at for at, one in own.items() if not (one.normalized or one.single_word)}
        )

    def found_in(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Where each starts and stops, and its id."""
        stop = 0
        while (start := text.find(self.stem, stop)) >= 0:
            stop = text.index("x", start + len(self.stem)) + 1
            if (token_id := self.ids.get(text[start:stop])) is not None:
                yield start, stop, token_id


class SegmentedText:
    """A text with placeholders, of which `memory` may have some segments. `marker_ids` are by placeholder id.

    Making it is quick. It is `encode` that takes a while, in proportion to `new_bytes`.
    """

    def __init__(
        self,
        text: str,
        cuts: Sequence[int],
        separators: Separators,
        marker_ids: Mapping[int, int],
        memory: Memory,
    ) -> None:
        self._text, self._marker_ids, self._memory = text, marker_ids, memory
        # No two tokenizers have one stem, so none is served what another has left.
        self._ids_kind, self._ends_kind = separators.stem, f"{separators.stem} ends"
        found = list(separators.found_in(text))
        self._begins_with_one = bool(found) and found[0][0] == 0
        between = found[self._begins_with_one :]
        self._starts = [0, *(start for start, _, _ in between)]
        self._stops = [*(stop for _, stop, _ in between), len(text)]  # past the separator that follows
        self._following = [token_id for _, _, token_id in between]
        self._sources = [text[start:stop] for start, stop in zip(self._starts, self._stops, strict=True)]
        self._ids = [memory.get(self._ids_kind, source) for source in self._sources]
        self._cuts = [(at := bisect_right(self._starts, cut) - 1, cut - self._starts[at]) for cut in cuts]
        self._ends = {at: memory.get(self._ends_kind, self._sources[at]) for at, past in self._cuts if past}

    @property
    def new_bytes(self) -> int:
        new = (
            one for at, one in enumerate(self._sources) if None in (self._ids[at], self._ends.get(at, b""))
        )
        return sum(len(one.encode(errors="replace")) for one in new)

    def encode(self, encoder: WindowedEncoder, limit: int) -> "tuple[array[int], list[int]]":
        """The tokens, and how many of them end by each cut. Raises `TooManyTokensError` well past `limit`."""
        for at in [at for at, ends in self._ends.items() if ends is None]:
            self._read_with_ends(at, encoder, limit)
        room = limit - sum(map(len, filter(None, self._ids))) // _TOKEN_BYTES
        for is_new, run in groupby(range(len(self._ids)), lambda at: self._ids[at] is None):
            if is_new:
                room -= self._read(list(run), encoder, room)
        if len(self._text) > WINDOW:  # a shorter one is counted to its end, for the error to quote
            check_count(limit - room, limit)
        parts = [one or b"" for one in self._ids]
        before = [0, *accumulate(map(len, parts))] if self._cuts else []
        offsets = [before[at] // _TOKEN_BYTES + self._ending_by(at, past) for at, past in self._cuts]
        return array("I", b"".join(parts)), offsets

    def _read(self, run: list[int], encoder: WindowedEncoder, limit: int) -> int:
        """Tokenizes successive segments in one call, and returns their number of tokens."""
        ids, start = encoder.ids(self._text[self._starts[run[0]] : self._stops[run[-1]]], limit), 0
        for at in run:
            start = self._keep(at, ids, start)
        return start

    def _read_with_ends(self, at: int, encoder: WindowedEncoder, limit: int) -> None:
        runs = list(encoder.runs(self._sources[at], limit))
        self._keep(at, list(chain.from_iterable(run.ids for run in runs)), 0)
        self._ends[at] = ends = array("I", chain.from_iterable(run.ends for run in runs)).tobytes()
        self._memory.put(self._ends_kind, self._sources[at], ends)

    def _keep(self, at: int, ids: list[int], start: int) -> int:
        """Takes a segment's tokens from `ids`, and returns where the next one's begin."""
        stop = len(ids)
        if at < len(self._following):
            stop = ids.index(self._following[at], start + (at > 0 or self._begins_with_one))
        own = ids[start:stop]
        self._ids[at] = packed = array("I", map(self._marker_ids.get, own, own)).tobytes()
        self._memory.put(self._ids_kind, self._sources[at], packed)
        return stop

    def _ending_by(self, at: int, character: int) -> int:
        return bisect_right(memoryview(self._ends[at] or b"").cast("I"), character) if character else 0
