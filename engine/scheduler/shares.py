"""Weighted fair sharing by virtual token counters: whoever was served least, for their weight, goes next."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from saltgate.engine.messages import PRIORITY_CLASSES, SchedulingParams
from saltgate.engine.scheduler.sequence import Sequence

_LIKELY_REPLY = 128  # tokens that count in advance, or a queue would fill every slot before it is charged
_QUANTUM = 256  # so that of two queues that were served alike, the weightier goes first
_MOST_CREDIT = 4096  # tokens, for a queue that took less than its share because it wanted no more
_SLACK = 512  # a lead that holds nobody back

VirtualTime = tuple[int, float]


@dataclass(eq=False, slots=True)
class OwnerQueue:
    """One owner's sequences of one priority and weight, oldest first. `served` is tokens over weight."""

    scheduling: SchedulingParams
    served: float
    is_new: bool = True  # none of its sequences has run yet
    running: list[Sequence] = field(default_factory=list)
    waiting: deque[Sequence] = field(default_factory=deque)

    @property
    def priority(self) -> int:
        return PRIORITY_CLASSES.index(self.scheduling.priority)

    @property
    def is_low_priority(self) -> bool:
        return self.scheduling.priority == "low"

    def virtual_time(self) -> VirtualTime:
        promised = sum(min(one.tokens_left, _LIKELY_REPLY) for one in self.running)
        return self.priority, self.served + (promised + _QUANTUM) / self.scheduling.weight

    def serve(self, tokens: int) -> None:
        self.served += tokens / self.scheduling.weight
        self.is_new &= not tokens


class FairShares:
    """Shares slots and pools of the given `sizes` among queues. `held` tells what a sequence has of each."""

    def __init__(self, sizes: list[int], held: Callable[[Sequence], list[int]]) -> None:
        self.queues: dict[SchedulingParams, OwnerQueue] = {}  # those with sequences
        self._debts: dict[SchedulingParams, float] = {}  # the counters of idle queues that are ahead
        self._sizes = sizes
        self._held = held

    def join(self, scheduling: SchedulingParams) -> OwnerQueue:
        """The queue for `scheduling`. Being idle earns nothing: a queue comes back level with the others."""
        if scheduling not in self.queues:
            level = _level(self._with_priority(scheduling.priority))
            self._debts = {
                one: served
                for one, served in self._debts.items()
                if one.priority != scheduling.priority or served > level
            }
            self.queues[scheduling] = OwnerQueue(scheduling, self._debts.pop(scheduling, level))
        return self.queues[scheduling]

    def leave_if_idle(self, queue: OwnerQueue) -> None:
        if not (queue.running or queue.waiting):
            priority = queue.scheduling.priority
            self._debts[queue.scheduling] = self.queues.pop(queue.scheduling).served
            if not self._with_priority(priority):
                self._debts = {one: served for one, served in self._debts.items() if one.priority != priority}

    def bound_credit(self) -> None:
        """Caps how far a queue lags, or one long stream would save up enough to shut all others out later."""
        for queues in map(self._with_priority, PRIORITY_CLASSES) if len(self.queues) > 1 else ():
            level = _level(queues)
            for queue in queues:
                most_lag = max(_MOST_CREDIT / queue.scheduling.weight, 2 * _SLACK)
                queue.served = max(queue.served, level - most_lag)

    def furthest_over(self) -> Sequence:
        """The youngest sequence of the queue that holds most for its weight, in the lowest priority class."""
        holders = (queue for queue in self.queues.values() if queue.running)
        fullest = max(holders, key=lambda queue: self._holding(queue, map(self._held, queue.running)))
        return fullest.running[-1]

    def victims_for(self, newcomer: Sequence, needed: list[int], lacking: list[int]) -> list[Sequence]:
        """The sequences to preempt for what `newcomer` is `lacking`, or none if they would not be enough.

        In the same class, a queue gives way only while it keeps as large a share as the newcomer's would be.
        """
        own = self.queues[newcomer.scheduling]
        rivals = {
            queue: list(map(self._held, queue.running))
            for queue in self.queues.values()
            if queue is not own
            and (own.is_new or (queue.priority, queue.served) >= (own.priority, own.served))
        }
        if not rivals:
            return []
        claim = self._holding(own, [needed, *map(self._held, own.running)])
        victims: list[Sequence] = []
        while max(lacking) > 0:
            left = {queue: self._holding(queue, held[:-1]) for queue, held in rivals.items() if held}
            if not left or left[queue := max(left, key=left.__getitem__)] < claim:
                return []
            lacking = [count - freed for count, freed in zip(lacking, rivals[queue].pop(), strict=True)]
            victims.append(queue.running[len(rivals[queue])])
        return victims

    def _holding(self, queue: OwnerQueue, held: Iterable[list[int]]) -> tuple[int, float]:
        """A queue's class, and its dominant share (of what it has most of) divided by its weight."""
        shares = (sum(counts) / size for size, *counts in zip(self._sizes, *held, strict=True))
        return queue.priority, max(shares) / queue.scheduling.weight

    def _with_priority(self, priority: str) -> list[OwnerQueue]:
        return [queue for queue in self.queues.values() if queue.scheduling.priority == priority]


def _level(queues: list[OwnerQueue]) -> float:
    """The counter that queues are levelled to. One with no prompt waiting lags by choice, and is left out."""
    backlogged = [
        queue.served for queue in queues if queue.waiting or not all(one.is_decoding for one in queue.running)
    ]
    return min(backlogged) if backlogged else max((queue.served for queue in queues), default=0)


def running_behind(
    virtual_time: VirtualTime, others: Iterable[tuple[OwnerQueue, VirtualTime]], least: float
) -> int:
    """Counts the running sequences of queues well short of `virtual_time` that have at `least` so many."""
    priority, counter = virtual_time
    counts = (len(queue.running) for queue, theirs in others if theirs < (priority, counter - _SLACK))
    return sum(count for count in counts if count >= least)


def may_pass(virtual_time: VirtualTime, blocked: VirtualTime | None) -> bool:
    """Whether a queue may pass a request that did not fit: only for a while, or a large one would starve."""
    return blocked is None or virtual_time < (blocked[0], blocked[1] + _MOST_CREDIT)
