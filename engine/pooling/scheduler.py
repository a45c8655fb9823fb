"""Chooses the inputs of each step, by self-clocked fair queueing among owners."""

import heapq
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
    taken_tokens: int = field(default=0, compare=False)

    @property
    def is_done(self) -> bool:
        return self.taken == len(self.request.inputs)


class InputRange(NamedTuple):
    """A request's inputs from `start` to `stop`."""

    queued: QueuedRequest
    start: int
    stop: int


@dataclass(slots=True)
class _OwnerQueue:
    scheduling: SchedulingParams
    number: int
    virtual_time: float  # goes on by each input's tokens over the weight
    served_tokens: int = 0
    requests: list[QueuedRequest] = field(default_factory=list)  # a heap

    @property
    def next_length(self) -> int:
        first = self.requests[0]
        return len(first.request.inputs[first.taken])

    def turn(self) -> "_Turn":
        finish = self.virtual_time + self.next_length / self.scheduling.weight
        return _Turn(PRIORITY_CLASSES.index(self.scheduling.priority), finish, self.number, self)


class _Turn(NamedTuple):
    priority: int
    finish: float
    number: int
    queue: _OwnerQueue


class InputScheduler:
    """A higher class goes first. Within a class, owners get tokens in proportion to their weights.

    An input is never split, so one that is longer than the `token_budget` has a step to itself.
    """

    def __init__(self, token_budget: int, most_inputs: int) -> None:
        self._token_budget = token_budget
        self._most_inputs = most_inputs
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
        queue.requests.remove(queued)
        heapq.heapify(queue.requests)
        if not queue.requests:
            del self._queues[queue.scheduling]

    def schedule(self) -> list[InputRange]:
        """Takes the next step's inputs. A request whose last input is among them leaves the scheduler."""
        turns = [queue.turn() for queue in self._queues.values()]
        heapq.heapify(turns)
        starts: dict[int, tuple[QueuedRequest, int]] = {}
        room = self._token_budget
        for _ in range(self._most_inputs):
            # Nobody passes an input that does not fit, or long ones would starve.
            if not turns or (starts and turns[0].queue.next_length > room):
                break
            queue = (turn := heapq.heappop(turns)).queue
            first = queue.requests[0]
            starts.setdefault(first.number, (first, first.taken))
            room -= self._take(turn)
            if queue.requests:
                heapq.heappush(turns, queue.turn())
        return [InputRange(queued, start, queued.taken) for queued, start in starts.values()]

    def _take(self, turn: _Turn) -> int:
        queue, priority = turn.queue, turn.queue.scheduling.priority
        first, length = queue.requests[0], queue.next_length
        queue.virtual_time, self._clocks[priority] = turn.finish, max(turn.finish, self._clocks[priority])
        queue.served_tokens += length
        first.taken += 1
        first.taken_tokens += length
        if first.is_done:
            heapq.heappop(queue.requests)
            if not queue.requests:
                del self._queues[queue.scheduling]
        return length
