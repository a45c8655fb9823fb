"""Sizes steps to the latency targets, and tells how long a new request would wait."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from statistics import fmean

from engine.scheduler.sequence import Sequence
from engine.scheduler.shares import Flow, Shares
from engine.scheduler.step_times import StepSize, StepTimes

_FOR_THE_STEP = 0.9  # of the per-token target; the rest is for the way to the client
_STEPS_TO_A_FIRST_TOKEN = 3  # a newcomer waits for the step that is running, and then has its own


@dataclass
class Pace:
    """A step of up to `free_rows` tokens takes about as long as a step of one."""

    token_budget: int
    max_running: int
    free_rows: float
    first_token_seconds: float | None = None
    per_token_seconds: float | None = None
    times: StepTimes = field(default_factory=StepTimes)
    usual_reply: float = 128

    def __post_init__(self) -> None:
        # Streams that took the whole budget would shut every newcomer out.
        self.max_running = max(1, min(self.max_running, self.token_budget * 7 // 8))

    @property
    def has_targets(self) -> bool:
        return bool(self.first_token_seconds or self.per_token_seconds)

    def note_step(self, size: StepSize, seconds: float) -> None:
        if self.has_targets and seconds > 0:
            self.times.learn(size, seconds)

    def note_reply(self, tokens: int) -> None:
        self.usual_reply += (tokens - self.usual_reply) / 16

    def least_prompt_tokens(self, streams: int) -> int:
        """Prompts move on a little, even if the step then misses a target."""
        return 1 + streams // 4 if streams else math.ceil(self.free_rows)

    def room(self, size: StepSize, start: int, streams: StepSize) -> int:
        """The tokens from `start` on that a step of this `size`, with its `streams`, can take in time."""
        most, limits = self.token_budget - size.tokens, []
        if self.first_token_seconds:
            of_streams = self.times.seconds(streams) if streams.tokens else 0
            limits.append(of_streams + self.first_token_seconds / _STEPS_TO_A_FIRST_TOKEN)
        if self.per_token_seconds and streams.tokens:
            limits.append(self.per_token_seconds * _FOR_THE_STEP)
        if not limits:
            return most
        # An estimate for a step far larger than any before it would be a guess.
        counts = range(1, min(most, max(16, 2 * self.times.most_tokens_seen)) + 1)
        seconds = min(limits) / self.times.margin
        return bisect_right(counts, seconds, key=lambda count: self.times.seconds(size.plus(start, count)))

    def lateness(self, newcomer: Sequence, shares: Shares, pool_tokens: int) -> float:
        """The seconds by which its first token would miss the target. It is the last in its flow's queue.

        A prompt that is too long for the target even alone would gain nothing by coming back, so then only
        its wait counts.
        """
        if not self.first_token_seconds or newcomer.standing.is_patient:
            return 0
        own = shares.flows[newcomer.standing]
        rivals = [flow for flow in shares.flows.values() if flow.lane <= own.lane]
        streams = StepSize()
        for sequence in (one for flow in rivals for one in flow.running if one.is_decoding):
            streams = streams.plus(sequence.scheduled, 1, samples=1)
        prefills = {flow: self._prefill_seconds([*flow.running, *flow.waiting], streams) for flow in rivals}
        turns = prefills[own] / own.standing.weight
        before = {
            flow: min(1.0, turns * flow.standing.weight / seconds) if flow.lane == own.lane else 1.0
            for flow, seconds in prefills.items()
            if seconds
        }
        total = sum(prefills[flow] * share for flow, share in before.items())
        total += self._slot_seconds(own, rivals, before, streams, pool_tokens)
        alone = self._prefill_seconds([newcomer], streams)
        return max(0.0, total - self.first_token_seconds - (alone if alone > self.first_token_seconds else 0))

    def _prefill_seconds(self, sequences: list[Sequence], streams: StepSize) -> float:
        size = StepSize()
        for one in (one for one in sequences if not one.is_decoding):
            start = one.scheduled if one.blocks else one.expected_reuse
            size = size.plus(start, len(one.tokens) - start)
        if not size.tokens:
            return 0
        middle, least = int(size.pairs / size.tokens), self.least_prompt_tokens(streams.tokens)
        chunk = max(self.room(streams, middle, streams), least)
        return size.tokens / chunk * self.times.seconds(streams.plus(middle, chunk))

    def _slot_seconds(
        self, own: Flow, rivals: list[Flow], before: dict[Flow, float], streams: StepSize, pool_tokens: int
    ) -> float:
        """A flow within its share of the slots gets one at once, by preemption."""
        running = [one for flow in rivals for one in flow.running]
        alike = [*running, *own.waiting]
        reply = fmean(min(one.max_length - one.prompt_length, self.usual_reply) for one in alike)
        fitting = pool_tokens // (fmean(one.prompt_length for one in alike) + reply / 2)
        slots = int(max(1, min(self.max_running, fitting)))
        if len(own.running) + len(own.waiting) <= slots * own.standing.weight / sum(
            one.standing.weight for one in rivals
        ):
            return 0
        lacking = len(running) + sum(len(flow.waiting) * share for flow, share in before.items()) - slots
        full = StepSize(slots, slots, streams.context, streams.pairs)
        return max(0, lacking) / slots * reply * self.times.seconds(full)
