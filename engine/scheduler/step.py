from engine.scheduler.pace import Pace
from engine.scheduler.sequence import Chunk, Sequence
from engine.scheduler.step_times import StepSize


class Step:
    """The chunks of one step, as they are gathered."""

    def __init__(self, pace: Pace) -> None:
        self.chunks: list[Chunk] = []
        self.size = StepSize()
        self._pace = pace
        self._streams = StepSize()
        self._prompt_tokens = 0
        self._is_wanted = False  # by more than the spare lane

    @property
    def spare_rows(self) -> int:
        """For drafts."""
        start = max(chunk.stop for chunk in self.chunks)
        return self._pace.room(self.size, start, self._streams)

    def room_for(self, sequence: Sequence) -> int:
        pace, is_spare = self._pace, sequence.standing.lane == "spare"
        most = pace.token_budget - self.size.tokens
        if is_spare and self._is_wanted:
            most = min(most, int(pace.free_rows) - self.size.tokens)
        if most <= 0 or sequence.is_decoding:
            return max(most, 0)
        least = pace.least_prompt_tokens(self._streams.tokens) - self._prompt_tokens
        return min(most, max(least, pace.room(self.size, sequence.scheduled, self._streams)))

    def add(self, sequence: Sequence) -> int:
        """As many of its tokens as fit. Returns their number."""
        start, is_decoding = sequence.scheduled, sequence.is_decoding
        if count := min(sequence.expected_length - start, self.room_for(sequence)):
            self.chunks.append(chunk := Chunk(sequence, start, start + count))
            sequence.running_chunks.append(chunk)
            self.size = self.size.plus(start, count, chunk.yields_token)
            self._prompt_tokens += 0 if is_decoding else count
            if sequence.standing.lane != "spare":
                self._is_wanted = True
                self._streams = self._streams.plus(start, 1, 1) if is_decoding else self._streams
        return count

    def drop(self, sequence: Sequence) -> int:
        """It was preempted. Returns the number of its tokens, whose room stays unused."""
        count = sum(chunk.stop - chunk.start for chunk in self.chunks if chunk.sequence is sequence)
        self.chunks = [chunk for chunk in self.chunks if chunk.sequence is not sequence]
        return count

    def size_with_drafts(self) -> StepSize:
        size = StepSize()
        for chunk in self.chunks:
            drafts = len(chunk.sequence.drafts)
            size = size.plus(chunk.start, chunk.stop - chunk.start + drafts, chunk.yields_token + drafts)
        return size
