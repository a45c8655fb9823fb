"""Incremental detokenization, with stop strings."""

import codecs
from bisect import bisect_left


class Detokenizer:
    """Turns a reply's bytes into text, holding back half characters and what may become a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.released_length = 0
        self.stopped: str | None = None  # at this stop string

    @property
    def decoded_length(self) -> int:
        return self.released_length + len(self._held)

    def push(self, data: bytes, *, may_stop: bool = True) -> str:
        """The text that is safe to show now. Sets `stopped` if a stop string came."""
        checked = len(self._held)
        self._held += self._decoder.decode(data)
        if not self._stops:
            return self._release(len(self._held))
        # Only a match that ends in the new text counts: earlier ones were passed over on purpose.
        ends = range(checked + 1, len(self._held) + 1)
        if may_stop and any(self._held.endswith(self._stops, 0, end) for end in ends):
            starts = ((self._held.find(stop, max(0, checked - len(stop) + 1)), stop) for stop in self._stops)
            start, self.stopped = min((start, stop) for start, stop in starts if start >= 0)
            return self._release(start)
        return self._release(self._start_of_possible_stop())

    def flush(self) -> str:
        """All that was held back, for a reply that ended without a stop string."""
        self._held += self._decoder.decode(b"", final=True)
        return self._release(len(self._held))

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held)):
            nearest = bisect_left(self._stops, ending := self._held[start:])
            if nearest < len(self._stops) and self._stops[nearest].startswith(ending):
                return start
        return len(self._held)

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self.released_length += count
        return text
