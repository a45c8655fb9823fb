"""Chooses the inputs of each step, by self-clocked fair queueing among owners."""

import heapq
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from saltgate.engine.messages import PRIORITY_CLASSES, Encode, SchedulingParams


@dataclass(order=True, slots=True)
class QueuedRequest:
    """A request, of whose inputs the first `taken` have had their step.

    It is `due` once its owner has been served as many tokens as it has. So an owner's query passes that
    owner's large requests, which cannot starve, and requests of one size go in the order in which they came.
    """

    due: int
    number: int
    request: Encode = field(compare=False)
    taken: int = field(default=0, compare=False)
    taken_tokens: int = field(default=0, compare=False)  # with those of an input that is paused
    layers_taken: int = field(default=0, compare=False)  # of that input

    @property
    def is_done(self) -> bool:
        return self.taken == len(self.request.inputs)

    @property
    def next_length(self) -> int:
        return len(self.request.inputs[self.taken])


class InputRange(NamedTuple):
    """A request's inputs from `start` to `stop`. One that `is_long` is alone, and gets one more layer."""

    queued: QueuedRequest
    start: int
    stop: int
    is_long: bool = False


@dataclass(slots=True)
class _OwnerQueue:
    scheduling: SchedulingParams
    number: int
    virtual_time: float  # goes on by each input's tokens over the weight
    served_tokens: int = 0
    requests: list[QueuedRequest] = field(default_factory=list)  # a heap


class _Turn(NamedTuple):
    priority: int
    finish: float
    number: int
    queue: _OwnerQueue
    queued: QueuedRequest
    cost: int


class InputScheduler:
    """A higher class goes first. Within a class, owners get tokens in proportion to their weights.

    An input is never split, so one that is longer than the `token_budget` has a step to itself for each of
    the model's `layers`, and is paused between them. Its states take memory, so each class has one such at a
    time.
    """

    def __init__(self, token_budget: int, most_inputs: int, layers: int) -> None:
        self._token_budget = token_budget
        self._most_inputs = most_inputs
        self._layers = layers
        self._paused: dict[str, QueuedRequest] = {}  # by class
        self._queues: dict[SchedulingParams, _OwnerQueue] = {}  # those with requests
        self._clocks = dict.fromkeys(
            PRIORITY_CLASSES, 0.0
        )  # at which a queue begins, so idling earns nothing
        self._arrivals = 0

    def add(self, request: Encode) -> QueuedRequest:
        scheduling = request.scheduling
        self._arrivals += 1
        if not self._queues:
            self._clocks = dict.fromkeys(PRIORITY_CLASSES, 0.0)
        if scheduling not in self._queues:
            self._queues[scheduling] = _OwnerQueue(
                scheduling, self._arrivals, self._clocks[scheduling.priority]
            )
        queue = self._queues[scheduling]
        queued = QueuedRequest(queue.served_tokens + sum(map(len, request.inputs)), self._arrivals, request)
        heapq.heappush(queue.requests, queued)
        return queued

    def remove(self, queued: QueuedRequest) -> None:
        queue = self._queues[queued.request.scheduling]
        if self._paused.get(queue.scheduling.priority) is queued:
            del self._paused[queue.scheduling.priority]
        if queue.requests[0] is queued:
            heapq.heappop(queue.requests)
        else:
            queue.requests.remove(queued)
            heapq.heapify(queue.requests)
        if not queue.requests:
            del self._queues[queue.scheduling]

    def schedule(self) -> list[InputRange]:
        """Takes the next step's inputs. A request whose last input is among them leaves the scheduler."""
        turns = [turn for queue in self._queues.values() if (turn := self._turn_of(queue))]
        heapq.heapify(turns)
        if turns and turns[0].queued.next_length > self._token_budget:
            return [self._take_layer(turns[0])]
        starts: dict[int, tuple[QueuedRequest, int]] = {}
        room = self._token_budget
        for _ in range(self._most_inputs):
            # Nobody passes an input that does not fit, or long ones would starve.
            if not turns or turns[0].queued.next_length > room:
                break
            turn = heapq.heappop(turns)
            starts.setdefault(turn.queued.number, (turn.queued, turn.queued.taken))
            room -= turn.cost
            self._charge(turn)
            turn.queued.taken_tokens += turn.cost
            self._pass_input(turn.queued)
            if turn.queue.requests and (following := self._turn_of(turn.queue)):
                heapq.heappush(turns, following)
        return [InputRange(queued, start, queued.taken) for queued, start in starts.values()]

    def _turn_of(self, queue: _OwnerQueue) -> _Turn | None:
        """The owner's next input or layer, or `None` if it has to wait for another's long input."""
        queued, scheduling = queue.requests[0], queue.scheduling
        if (cost := queued.next_length) > self._token_budget:
            queued = self._paused.get(scheduling.priority, queued)
            if queued.request.scheduling != scheduling:
                return None
            cost = math.ceil(queued.next_length / self._layers)
        finish = queue.virtual_time + cost / scheduling.weight
        return _Turn(PRIORITY_CLASSES.index(scheduling.priority), finish, queue.number, queue, queued, cost)

    def _take_layer(self, turn: _Turn) -> InputRange:
        queued, priority, index = turn.queued, turn.queue.scheduling.priority, turn.queued.taken
        self._charge(turn)
        if not queued.layers_taken:
            self._paused[priority] = queued
            queued.taken_tokens += queued.next_length
        queued.layers_taken = (queued.layers_taken + 1) % self._layers
        if not queued.layers_taken:
            del self._paused[priority]
            self._pass_input(queued)
        return InputRange(queued, index, index + 1, is_long=True)

    def _charge(self, turn: _Turn) -> None:
        """An owner that has waited for a long input rejoins at the clock, or it would hold up the others."""
        queue, priority = turn.queue, turn.queue.scheduling.priority
        queue.virtual_time = self._clocks[priority] = max(turn.finish, self._clocks[priority])
        queue.served_tokens += turn.cost

    def _pass_input(self, queued: QueuedRequest) -> None:
        queued.taken += 1
        if queued.is_done:
            self.remove(queued)
