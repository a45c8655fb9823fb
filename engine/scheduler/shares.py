"""Weighted fair sharing by virtual token counters: whoever was served least, for their weight, goes next."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from engine.messages import LANES, Standing
from engine.scheduler.sequence import Sequence

_LIKELY_REPLY = 128  # tokens that count in advance, or a flow would fill every slot before it was charged
_NEXT_SERVING = 256  # so that of two flows that were served alike, the weightier goes first
_MOST_CREDIT = 4096  # tokens, for a flow that took less than its share because it wanted no more
_SLACK = 512  # a lead that holds nobody back

Turn = tuple[int, float]


@dataclass(eq=False, slots=True)
class Flow:
    """The sequences of one standing, oldest first. `served` is its tokens, divided by its weight."""

    standing: Standing
    served: float
    is_new: bool = True  # none of its sequences has run yet
    running: list[Sequence] = field(default_factory=list)
    waiting: deque[Sequence] = field(default_factory=deque)

    @property
    def lane(self) -> int:
        return LANES.index(self.standing.lane)

    @property
    def is_spare(self) -> bool:
        return self.standing.lane == "spare"

    def turn(self) -> Turn:
        promised = sum(min(one.tokens_left, _LIKELY_REPLY) for one in self.running)
        return self.lane, self.served + (promised + _NEXT_SERVING) / self.standing.weight

    def serve(self, tokens: int) -> None:
        self.served += tokens / self.standing.weight
        self.is_new &= not tokens


class Shares:
    """There are several things to share, of these `sizes`. `held` tells how much of each a sequence has."""

    def __init__(self, sizes: list[int], held: Callable[[Sequence], list[int]]) -> None:
        self.flows: dict[Standing, Flow] = {}  # those with sequences
        self._debts: dict[Standing, float] = {}  # the counters of idle flows that are ahead
        self._sizes = sizes
        self._held = held

    def join(self, standing: Standing) -> Flow:
        """Being idle earns nothing: a flow comes back level with the others."""
        if standing not in self.flows:
            level = _level(self._in_lane(standing.lane))
            self._debts = {
                one: served
                for one, served in self._debts.items()
                if one.lane != standing.lane or served > level
            }
            self.flows[standing] = Flow(standing, self._debts.pop(standing, level))
        return self.flows[standing]

    def leave_if_idle(self, flow: Flow) -> None:
        if not (flow.running or flow.waiting):
            lane = flow.standing.lane
            self._debts[flow.standing] = self.flows.pop(flow.standing).served
            if not self._in_lane(lane):
                self._debts = {one: served for one, served in self._debts.items() if one.lane != lane}

    def bound_credit(self) -> None:
        """Or one long stream would save up enough for its owner to shut everyone else out later."""
        for flows in map(self._in_lane, LANES) if len(self.flows) > 1 else ():
            level = _level(flows)
            for flow in flows:
                flow.served = max(flow.served, level - max(_MOST_CREDIT / flow.standing.weight, 2 * _SLACK))

    def furthest_over(self) -> Sequence:
        """The youngest sequence of the flow that holds most for its weight, in the last lane."""
        holders = (flow for flow in self.flows.values() if flow.running)
        return max(holders, key=lambda flow: self._holding(flow, map(self._held, flow.running))).running[-1]

    def victims_for(self, newcomer: Sequence, needed: list[int], lacking: list[int]) -> list[Sequence]:
        """Those that give way for what it is `lacking`, or none if that is not enough.

        In its own lane, a flow gives way only while it keeps as large a share as the newcomer's would be.
        """
        own = self.flows[newcomer.standing]
        rivals = {
            flow: list(map(self._held, flow.running))
            for flow in self.flows.values()
            if flow is not own and (own.is_new or (flow.lane, flow.served) >= (own.lane, own.served))
        }
        if not rivals:
            return []
        claim = self._holding(own, [needed, *map(self._held, own.running)])
        victims: list[Sequence] = []
        while max(lacking) > 0:
            left = {flow: self._holding(flow, held[:-1]) for flow, held in rivals.items() if held}
            if not left or left[flow := max(left, key=left.__getitem__)] < claim:
                return []
            lacking = [count - freed for count, freed in zip(lacking, rivals[flow].pop(), strict=True)]
            victims.append(flow.running[len(rivals[flow])])
        return victims

    def _holding(self, flow: Flow, held: Iterable[list[int]]) -> tuple[int, float]:
        """By the thing that it has the largest share of."""
        shares = (sum(counts) / size for size, *counts in zip(self._sizes, *held, strict=True))
        return flow.lane, max(shares) / flow.standing.weight

    def _in_lane(self, lane: str) -> list[Flow]:
        return [flow for flow in self.flows.values() if flow.standing.lane == lane]


def _level(flows: list[Flow]) -> float:
    """A flow with no prompt waiting is behind only because it wants no more."""
    backlogged = [
        flow.served for flow in flows if flow.waiting or not all(one.is_decoding for one in flow.running)
    ]
    return min(backlogged) if backlogged else max((flow.served for flow in flows), default=0)


def running_behind(turn: Turn, others: Iterable[tuple[Flow, Turn]], least: float) -> int:
    """The sequences of flows that are well short of this `turn` and have at `least` so many."""
    lane, counter = turn
    counts = (len(flow.running) for flow, theirs in others if theirs < (lane, counter - _SLACK))
    return sum(count for count in counts if count >= least)


def may_pass(turn: Turn, blocked: Turn | None) -> bool:
    """A request that does not fit is passed only for a while, or a large one might never be admitted."""
    return blocked is None or turn < (blocked[0], blocked[1] + _MOST_CREDIT)
