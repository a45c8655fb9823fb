"""Keeps one owner's long or many prompts from filling every step, which all other owners wait for."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

from saltgate.engine.messages import SchedulingParams
from saltgate.engine.scheduler.sequence import Sequence
from saltgate.engine.scheduler.shares import OwnerQueue
from saltgate.engine.scheduler.step_limits import StepLimits
from saltgate.engine.scheduler.step_times import StepSize

_LEAST_BACKLOG = 512  # tokens
_ADDED_TIME = 1 / 4  # to the time that steps take without backlogs
_CHUNK_STEPS = 3  # a chunk may take as long as so many steps of one token, which a newcomer can wait out
_REMEMBERED_STEPS = 256
_ONE_TOKEN = StepSize().plus(0, 1, samples=1)


class _LastSeen(NamedTuple):
    step: int
    priority: int


class PrefillThrottle:
    """Bounds the time that backlogged queues add to the steps which light queues wait for.

    A queue is backlogged while its owner's prompts, recent and to come, are more than two steps' worth. It is
    light if it is not, and has nothing waiting. A chunk within the bound would be inefficient, so it is
    larger, and the excess time is a debt that the next steps pay off. Chunks stay short for a while after
    another owner was light, as it is likely to come back.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self._threshold = max(_LEAST_BACKLOG, 2 * limits.token_budget)
        self._recent_tokens: dict[str, float] = {}  # of prompts, by owner
        self._last_light: dict[str, _LastSeen] = {}
        self._queues: Collection[OwnerQueue] = ()
        self._backlogged: dict[SchedulingParams, OwnerQueue] = {}
        self._queued: set[OwnerQueue] = set()
        self._debt_seconds = 0.0
        self._step = 0

    def begin_step(self, queues: Collection[OwnerQueue]) -> None:
        self._step += 1
        # So many tokens a step cost the others nothing, and are forgotten once the backlog is gone.
        busy, free = {scheduling.owner for scheduling in self._backlogged}, self._limits.free_rows
        left = ((owner, tokens - free * (owner not in busy)) for owner, tokens in self._recent_tokens.items())
        self._recent_tokens = {owner: tokens for owner, tokens in left if tokens > 0}
        since = self._step - _REMEMBERED_STEPS
        self._last_light = {owner: seen for owner, seen in self._last_light.items() if seen.step > since}
        self._queues, self._backlogged = queues, {}
        for queue in queues:
            self.note(queue, 0)

    def note(self, queue: OwnerQueue, prompt_tokens: int) -> None:
        """Counts prompt tokens that a queue added to the step, and sees whether it is now backlogged."""
        owner = queue.scheduling.owner
        recent = self._recent_tokens.get(owner, 0) + prompt_tokens
        if prompt_tokens:
            self._recent_tokens[owner] = min(recent, 2 * self._threshold)
        to_come = sum(one.work_after(one.scheduled) for one in queue.running if not one.is_decoding)
        # A latency target is the operator's own word on how long a step may be.
        if (to_come or queue.waiting) and recent + to_come > self._threshold and not self._limits.has_targets:
            self._backlogged[queue.scheduling] = queue

    def applies_to(self, scheduling: SchedulingParams) -> bool:
        return self._added_time(scheduling) is not None

    def room(self, sequence: Sequence, size: StepSize, rest: StepSize) -> int:
        """How many tokens a throttled prompt may add to a step of `size`, of which `rest` is unthrottled."""
        limits, added_time = self._limits, self._added_time(sequence.scheduling) or 0
        if not (quickest := limits.times.seconds(_ONE_TOKEN)):
            return limits.token_budget  # no step has been timed yet
        seconds = limits.times.seconds(rest) if rest.tokens else quickest
        within = partial(
            limits.room_within, size=size, start=sequence.scheduled, is_scored=bool(sequence.unscored)
        )
        if self._debt_seconds and rest.tokens:  # the other half pays it off
            return within(seconds * (1 + added_time / 2))
        most = seconds + max(added_time * seconds, _CHUNK_STEPS * quickest)
        return max(within(most), int(size == rest))

    def end_step(self, size: StepSize, rest: StepSize) -> None:
        if added_time := max(filter(None, map(self._added_time, self._backlogged)), default=0):
            beyond = self._limits.times.seconds(size) - (1 + added_time) * self._limits.times.seconds(rest)
            self._debt_seconds = max(0, self._debt_seconds + beyond) if rest.tokens else 0
        self._queued = {queue for queue in self._queues if queue.waiting}
        for queue in self._light_queues():
            self._last_light[queue.scheduling.owner] = _LastSeen(self._step, queue.priority)

    def _added_time(self, scheduling: SchedulingParams) -> float | None:
        """The share of time that a queue may add, or `None` if it has no backlog or holds nobody up."""
        if not (own := self._backlogged.get(scheduling)):
            return None
        others = (one for one in self._light_queues() if one.scheduling.owner != scheduling.owner)
        if weight := _weight_of(one for one in others if one.priority <= own.priority):
            return _ADDED_TIME * max(1, _weight_of(self._backlogged.values()) / weight)
        lately = (seen for owner, seen in self._last_light.items() if owner != scheduling.owner)
        return _ADDED_TIME if any(seen.priority <= own.priority for seen in lately) else None

    def _light_queues(self) -> list[OwnerQueue]:
        return [
            one for one in self._queues if one.scheduling not in self._backlogged and one not in self._queued
        ]


def _weight_of(queues: Iterable[OwnerQueue]) -> float:
    """The queues' total weight. Each owner counts once, so it gains nothing by having several."""
    weights: dict[str, float] = {}
    for queue in queues:
        weights[queue.scheduling.owner] = max(queue.scheduling.weight, weights.get(queue.scheduling.owner, 0))
    return sum(weights.values())
