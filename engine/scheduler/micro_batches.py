"""Spreads the work evenly over a pipeline's micro-batches, since the largest sets the pace of all."""

import math
import sys
from collections.abc import Container, Iterable
from itertools import islice
from typing import NamedTuple

from saltgate.engine.scheduler.sequence import Sequence
from saltgate.engine.scheduler.shares import OwnerQueue
from saltgate.engine.scheduler.step_limits import StepLimits
from saltgate.engine.scheduler.step_times import StepSize

_ROUNDS_OF_PROMPTS = 2  # a step takes so small a part of the prompts that they would last so many rounds
_LEAST_CHUNK = 4  # times the free rows: fewer tokens are not worth a reading of the weights


class MicroBatch(NamedTuple):
    """The part of the work that a step may take. As it stands here, that is all of it.

    `streams_elsewhere` are those of one other micro-batch, which wait for this one at every stage.
    """

    left_out: Container[Sequence] = ()
    prompt_tokens: int = sys.maxsize
    streams_elsewhere: StepSize = StepSize()
    is_wanted_elsewhere: bool = False  # by any sequence above the low priority class


def next_micro_batch(queues: Iterable[OwnerQueue], limits: StepLimits) -> MicroBatch:
    normal: list[Sequence] = []
    low: list[Sequence] = []
    prompt_tokens = 0
    for queue in queues:
        (low if queue.is_low_priority else normal).extend(queue.running)
        prompts = (one for one in queue.running if not one.is_decoding)
        prompt_tokens += sum(one.work_after(one.scheduled) for one in prompts)
        next_up = islice(queue.waiting, max(0, limits.max_running - len(queue.running)))
        prompt_tokens += sum(one.work_after(one.expected_reuse) for one in next_up)
    others = _streams_left_out(normal, limits.stages)
    elsewhere = StepSize()
    for sequence in others[:: limits.stages - 1]:
        elsewhere = elsewhere.plus(sequence.scheduled, 1, samples=1)
    part = max(_LEAST_CHUNK * limits.free_rows, prompt_tokens / (_ROUNDS_OF_PROMPTS * limits.stages))
    return MicroBatch(
        {*others, *_streams_left_out(low, limits.stages)},
        math.ceil(part),
        elsewhere,
        is_wanted_elsewhere=any(one.running_chunks for one in normal),
    )


def _streams_left_out(running: list[Sequence], stages: int) -> list[Sequence]:
    """The streams whose token is being computed, and those beyond an even share that have waited least."""
    in_flight: list[Sequence] = []
    ready: list[Sequence] = []
    for sequence in running:
        if sequence.scheduled >= len(sequence.tokens):
            in_flight.append(sequence)
        elif sequence.is_decoding and not sequence.is_stalled:
            ready.append(sequence)
    ready.sort(key=lambda one: one.last_step)
    return in_flight + ready[math.ceil((len(in_flight) + len(ready)) / stages) :]
