"""Fills one step with chunks, within its limits."""

from saltgate.engine.scheduler.images import TileWork
from saltgate.engine.scheduler.micro_batches import MicroBatch
from saltgate.engine.scheduler.sequence import Sequence, TokenChunk
from saltgate.engine.scheduler.step_limits import StepLimits
from saltgate.engine.scheduler.step_times import StepSize
from saltgate.engine.scheduler.throttle import PrefillThrottle


class ScheduledStep:
    """The chunks of one step, as they are gathered."""

    def __init__(self, limits: StepLimits, throttle: PrefillThrottle, part: MicroBatch) -> None:
        self.chunks: list[TokenChunk] = []
        self.tile_work: list[TileWork] = []  # which comes before the chunks
        self.size = self._unthrottled = StepSize()
        self._limits = limits
        self._throttle = throttle
        self._part = part
        self._streams = StepSize()
        self._prompt_tokens = 0
        self._is_wanted = part.is_wanted_elsewhere  # by any sequence above the low priority class

    @property
    def unthrottled(self) -> StepSize:
        """The work that waits for this step's throttled prompts."""
        return self._unthrottled if self._unthrottled.tokens else self._part.streams_elsewhere

    @property
    def _waiting_streams(self) -> StepSize:
        return self._streams if self._streams.tokens else self._part.streams_elsewhere

    @property
    def spare_rows(self) -> int:
        """The number of rows that are left for drafts."""
        start = max(chunk.stop for chunk in self.chunks)
        return self._limits.room(self.size, start, self._waiting_streams)

    def room_for(self, sequence: Sequence) -> int:
        limits, is_low_priority = self._limits, sequence.scheduling.priority == "low"
        most = limits.token_budget - self.size.tokens
        if is_low_priority and self._is_wanted:
            most = min(most, int(limits.free_rows) - self.size.tokens)
        if most <= 0 or sequence.is_decoding:
            return max(most, 0)
        most, streams = (
            min(most, max(0, self._part.prompt_tokens - self._prompt_tokens)),
            self._waiting_streams,
        )
        if self._throttle.applies_to(sequence.scheduling):
            room = self._throttle.room(sequence, self.size, self.unthrottled)
            return min(most, room)
        least = limits.least_prompt_tokens(streams.tokens) - self._prompt_tokens
        room = limits.room(self.size, sequence.scheduled, streams, is_scored=bool(sequence.unscored))
        return min(most, max(least, room))

    def add(self, sequence: Sequence) -> int:
        """Adds as many of a sequence's tokens as fit. Returns their number, plus any spent on images."""
        start, is_decoding = sequence.scheduled, sequence.is_decoding
        stop = min(sequence.expected_length, sequence.max_length)  # its prompt may fill the context
        room = self.room_for(sequence)
        spent = count = min(stop - start, room)
        if sequence.images and room and not is_decoding:
            work, stop, spent = sequence.images.advance(start, stop, room)
            self.tile_work += work
            count = stop - start
        logit_rows = 0
        if count:
            self.chunks.append(chunk := TokenChunk(sequence, start, start + count))
            sequence.running_chunks.append(chunk)
            logit_rows = chunk.logit_rows
        if spent:
            self.size = self.size.plus(start, spent, logit_rows)
            self._prompt_tokens += 0 if is_decoding else spent
            if is_decoding or not self._throttle.applies_to(sequence.scheduling):
                self._unthrottled = self._unthrottled.plus(start, spent, logit_rows)
            if sequence.scheduling.priority != "low":
                self._is_wanted = True
                self._streams = self._streams.plus(start, 1, 1) if is_decoding else self._streams
        return spent

    def drop(self, sequence: Sequence) -> int:
        """Removes a preempted sequence. Returns the number of its tokens, whose room stays unused."""
        count = sum(chunk.stop - chunk.start for chunk in self.chunks if chunk.sequence is sequence)
        self.chunks = [chunk for chunk in self.chunks if chunk.sequence is not sequence]
        self.tile_work = [work for work in self.tile_work if work.images is not sequence.images]
        return count

    def size_with_drafts(self) -> StepSize:
        """The work that the step really does, whenever that was counted against a budget."""
        size = StepSize().plus_encoding(sum(work.cost for work in self.tile_work))
        for chunk in self.chunks:
            drafts = len(chunk.sequence.drafts)
            size = size.plus(chunk.start, chunk.stop - chunk.start + drafts, chunk.logit_rows + drafts)
        return size
