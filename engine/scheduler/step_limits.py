"""Sizes steps to the latency targets, and tells how long a new request would wait."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from statistics import fmean

from saltgate.engine.scheduler.sequence import Sequence
from saltgate.engine.scheduler.shares import FairShares, OwnerQueue
from saltgate.engine.scheduler.step_times import StepSize, StepTimes

_FOR_THE_STEP = 0.9  # of the per-token target; the rest is for the way to the client
_STEPS_TO_A_FIRST_TOKEN = 3  # a newcomer waits for the step that is running, and then has its own


@dataclass
class StepLimits:
    """What bounds a step's size. A step of up to `free_rows` tokens takes about as long as one of one.

    A pipeline has a step in flight for each of its `stages`. A step's time is then that of a round in which
    all are like it, which is how long its streams wait for a token.
    """

    token_budget: int
    max_running: int
    free_rows: float
    first_token_seconds: float | None = None
    per_token_seconds: float | None = None
    stages: int = 1
    times: StepTimes = field(default_factory=StepTimes)
    usual_reply: float = 128

    def __post_init__(self) -> None:
        # Streams that took the whole budget would shut every newcomer out.
        self.max_running = max(1, min(self.max_running, self.token_budget * 7 // 8))

    @property
    def has_targets(self) -> bool:
        return bool(self.first_token_seconds or self.per_token_seconds)

    def note_step(self, size: StepSize, seconds: float) -> None:
        if seconds > 0:
            self.times.learn(size, seconds)

    def note_reply(self, tokens: int) -> None:
        self.usual_reply += (tokens - self.usual_reply) / 16

    def least_prompt_tokens(self, streams: int) -> int:
        """The prompt tokens that a step takes even if it then misses a target, so that prompts move on."""
        return 1 + streams // 4 if streams else math.ceil(self.free_rows)

    def room(self, size: StepSize, start: int, streams: StepSize, *, is_scored: bool = False) -> int:
        """How many tokens from `start` on a step of this `size`, with its `streams`, can take in time.

        Each token of a prompt that `is_scored` needs a row of logits too.
        """
        limits = []
        if self.first_token_seconds:
            of_streams = self.times.seconds(streams) if streams.tokens else 0
            limits.append(of_streams + self.first_token_seconds / _STEPS_TO_A_FIRST_TOKEN)
        if self.per_token_seconds and streams.tokens:
            limits.append(self.per_token_seconds * _FOR_THE_STEP)
        if not limits:
            return self.token_budget - size.tokens
        return self.room_within(min(limits) / self.times.margin, size, start, is_scored=is_scored)

    def room_within(self, seconds: float, size: StepSize, start: int, *, is_scored: bool) -> int:
        most = self.token_budget - size.tokens
        # An estimate for a step far larger than any before it would be a guess.
        counts = range(1, min(most, max(16, 2 * self.times.most_tokens_seen)) + 1)
        return bisect_right(
            counts, seconds, key=lambda count: self.times.seconds(size.plus(start, count, count * is_scored))
        )

    def lateness(self, newcomer: Sequence, shares: FairShares, pool_tokens: int) -> float:
        """The seconds by which the last sequence of a queue, `newcomer`, would miss the first-token target.

        A prompt that is too long for the target even alone would gain nothing by coming back, so then only
        its wait counts.
        """
        if not self.first_token_seconds or newcomer.scheduling.may_wait:
            return 0
        own = shares.queues[newcomer.scheduling]
        rivals = [queue for queue in shares.queues.values() if queue.priority <= own.priority]
        streams = StepSize()
        for sequence in [one for queue in rivals for one in queue.running if one.is_decoding][:: self.stages]:
            streams = streams.plus(sequence.scheduled, 1, samples=1)
        prefills = {
            queue: self._prefill_seconds([*queue.running, *queue.waiting], streams) for queue in rivals
        }
        turns = prefills[own] / own.scheduling.weight
        before = {
            queue: min(1.0, turns * queue.scheduling.weight / seconds)
            if queue.priority == own.priority
            else 1.0
            for queue, seconds in prefills.items()
            if seconds
        }
        total = sum(prefills[queue] * share for queue, share in before.items())
        total += self._slot_seconds(own, rivals, before, streams, pool_tokens)
        alone = self._prefill_seconds([newcomer], streams)
        return max(0.0, total - self.first_token_seconds - (alone if alone > self.first_token_seconds else 0))

    def _prefill_seconds(self, sequences: list[Sequence], streams: StepSize) -> float:
        size = StepSize()
        for one in (one for one in sequences if not one.is_decoding):
            start = one.scheduled if one.blocks else one.expected_reuse
            count = len(one.tokens) - start
            size = size.plus(start, count).plus_encoding(one.work_after(start) - count)
        if not size.tokens:
            return 0
        middle, least = int(size.pairs / size.tokens), self.least_prompt_tokens(streams.tokens)
        chunk = max(self.room(streams, middle, streams), least)
        steps = size.tokens / chunk
        return max(steps / self.stages, min(steps, 1)) * self.times.seconds(streams.plus(middle, chunk))

    def _slot_seconds(
        self,
        own: OwnerQueue,
        rivals: list[OwnerQueue],
        before: dict[OwnerQueue, float],
        streams: StepSize,
        pool_tokens: int,
    ) -> float:
        """The wait for a slot. A queue within its share of the slots gets one at once, by preemption."""
        running = [one for queue in rivals for one in queue.running]
        alike = [*running, *own.waiting]
        reply = fmean(min(one.max_length - one.prompt_length, self.usual_reply) for one in alike)
        fitting = pool_tokens // (fmean(one.prompt_length for one in alike) + reply / 2)
        slots = int(max(1, min(self.max_running, fitting)))
        own_slots = slots * own.scheduling.weight / sum(one.scheduling.weight for one in rivals)
        if len(own.running) + len(own.waiting) <= own_slots:
            return 0
        lacking = len(running) + sum(len(queue.waiting) * share for queue, share in before.items()) - slots
        rows = math.ceil(slots / self.stages)
        full = StepSize(rows, rows, streams.context, streams.pairs)
        return max(0, lacking) / slots * reply * self.times.seconds(full)
