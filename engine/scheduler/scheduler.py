"""Continuous batching: admits, advances and preempts sequences."""

import time

from saltgate.engine.cache.caches import Caches, ResumePoint
from saltgate.engine.cache.kinds.base import PagesByHash
from saltgate.engine.cache.tiers import DISK_TIMEOUT_SECONDS
from saltgate.engine.cache.transfers import PageLoad, RemotePage, StoredPage
from saltgate.engine.errors import TooLateError
from saltgate.engine.scheduler.micro_batches import MicroBatch, next_micro_batch
from saltgate.engine.scheduler.sequence import Sequence, TokenChunk
from saltgate.engine.scheduler.shares import FairShares, OwnerQueue, VirtualTime, may_pass, running_behind
from saltgate.engine.scheduler.step import ScheduledStep
from saltgate.engine.scheduler.step_limits import StepLimits
from saltgate.engine.scheduler.step_times import StepTimes
from saltgate.engine.scheduler.throttle import PrefillThrottle

_SATURATION = 2.5  # times the free rows: more streams than that only slow each other down
_IMAGE_PROMPTS_AHEAD = 2  # of a queue, that wait with their pixels or for them
_LOOKED_UP_A_STEP = 4096  # tokens of a prompt that does not fit, on average


class Scheduler:
    """Spends each step's token budget on moving sequences' computed tokens toward their length.

    Every stream gets its token. The rest goes to prompts, queue by queue, and oldest first in each. When
    slots or pages run out, the queue that is furthest over its share gives up its youngest. As any one
    sequence fits the pools, all of them finish. One whose pages are coming from RAM, disk or a peer, or whose
    grammar is behind, keeps its slot but is left out of the steps. One whose pixels are to come is passed
    over.
    """

    def __init__(self, caches: Caches, limits: StepLimits) -> None:
        self.caches = caches
        self.limits = limits
        sizes = [limits.max_running, *(pool.block_count for pool in caches.pools)]
        self.shares = FairShares(sizes, lambda sequence: [1, *caches.held(sequence)])
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._throttle = PrefillThrottle(limits)
        self._steps = 0
        self._next_tries: dict[OwnerQueue, int] = {}  # of queues whose prompt did not fit, unless one leaves

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. Raises `TooLateError` if its first token would miss the latency target."""
        self.shares.join(sequence.scheduling).waiting.append(sequence)
        if self.limits.first_token_seconds:
            sequence.expected_reuse = self.caches.resume_point_of(sequence).offset
            pool_tokens = self.caches.pools[0].block_count * self.caches.block_size
            if seconds := self.limits.lateness(sequence, self.shares, pool_tokens):
                self.remove(sequence)
                raise TooLateError(seconds)

    def add_first(self, sequences: list[Sequence]) -> None:
        """Puts sequences at the head of their queues. They ran a moment ago, so are likely to be cached."""
        for sequence in reversed(sequences):
            self._next_tries.clear()
            sequence.expected_reuse = sequence.reusable
            self.shares.join(sequence.scheduling).waiting.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self.shares.queues[sequence.scheduling]
        if sequence.blocks:
            self._stop(sequence)
        else:
            queue.waiting.remove(sequence)
        self._next_tries.clear()
        if sequence.images:
            sequence.images.release()
        self.shares.leave_if_idle(queue)

    @property
    def can_work_ahead(self) -> bool:
        """Whether a step can be scheduled before the last has ended.

        It must not have to preempt, and it must know where each sequence goes on, which drafts leave open.
        """
        return not any(one.drafts for one in self.running) and self.caches.can_grow(self.running)

    @property
    def can_add_micro_batch(self) -> bool:
        """Whether there is work beside the steps that are in the pipeline, and none need be preempted."""
        is_left = any(one.scheduled < len(one.tokens) for one in self.running)
        is_left = is_left or any(queue.waiting for queue in self.shares.queues.values())
        return is_left and self.caches.can_grow(self.running)

    def schedule(self) -> ScheduledStep:
        self._steps += 1
        is_pipeline = self.limits.stages > 1
        part = next_micro_batch(self.shares.queues.values(), self.limits) if is_pipeline else MicroBatch()
        for sequence in [one for one in self.running if one not in part.left_out]:
            if sequence.blocks and (load := sequence.load) and (load.is_over or _is_stuck(load)):
                self._end_load(sequence, load)
            while sequence.blocks and not self.caches.grow(sequence):
                self._preempt(self.shares.furthest_over())
        self.shares.bound_credit()
        self._throttle.begin_step(self.shares.queues.values())
        step, blocked = ScheduledStep(self.limits, self._throttle, part), None
        queues = sorted(self.shares.queues.values(), key=lambda queue: (queue.priority, queue.served))
        for is_low_priority in (False, True):
            prompts = {}
            for queue in (one for one in queues if one.is_low_priority == is_low_priority):
                ready = [one for one in queue.running if not (one.is_stalled or one in part.left_out)]
                prompts[queue] = [one for one in ready if not one.is_decoding]
                queue.serve(sum(step.add(one) for one in ready if one.is_decoding))
            blocked = self._add_prompts(step, prompts, blocked)
        self._throttle.end_step(step.size, step.unthrottled)
        self.caches.begin(step.chunks)
        for chunk in step.chunks:
            chunk.sequence.last_step = self._steps
        return step

    def forget_steps(self) -> None:
        """Forgets how long the steps so far took, and whose they were."""
        self.limits.times = StepTimes()
        self._throttle = PrefillThrottle(self.limits)

    def make_room_for_draft(self, sequence: Sequence) -> bool:
        return self.caches.grow(sequence, len(sequence.drafts) + 1)

    def accept_draft(self, chunk: TokenChunk) -> TokenChunk:
        """Charges for an accepted draft, and returns its chunk: the one token after `chunk`."""
        self.shares.queues[chunk.sequence.scheduling].serve(1)
        return TokenChunk(chunk.sequence, chunk.stop, chunk.stop + 1)

    def collect(self, chunk: TokenChunk) -> bool:
        """Notes that a chunk has left the device. Returns false if its sequence was removed meanwhile."""
        if is_current := chunk.is_current:
            del chunk.sequence.running_chunks[0]
        return is_current

    def commit(self, chunk: TokenChunk) -> PagesByHash:
        """Note that `chunk` was computed. Returns the pages that its sequence no longer holds."""
        chunk.sequence.computed = chunk.stop
        if chunk.sequence.images:
            chunk.sequence.images.passed(chunk.stop)
        return self.caches.commit(chunk)

    def _add_prompts(
        self, step: ScheduledStep, running: dict[OwnerQueue, list[Sequence]], blocked: VirtualTime | None
    ) -> VirtualTime | None:
        """Adds prompts in fair order. `blocked`, like the result, is the first turn that did not fit."""
        contenders = [queue for queue, own in running.items() if own or queue.waiting]
        times = {queue: queue.virtual_time() for queue in running} if contenders else {}
        while contenders:
            queue = min(contenders, key=times.__getitem__)
            sequence = running[queue].pop(0) if running[queue] else None
            may_admit = not sequence and may_pass(times[queue], blocked) and self._may_grow(queue, times)
            has_room = may_admit and queue.waiting and step.room_for(queue.waiting[0])
            if has_room and self._steps < self._next_tries.get(queue, 0):
                blocked = blocked or times[queue]
            elif has_room and (ready := self._next_ready(queue)):
                if self._admit(*ready, step):
                    sequence = ready[0]
                else:
                    blocked = blocked or times[queue]
                    self._next_tries[queue] = self._steps + len(ready[0].tokens) // _LOOKED_UP_A_STEP
            if not sequence:
                contenders.remove(queue)
            elif sequence.blocks and not sequence.is_stalled:
                queue.serve(count := step.add(sequence))
                self._throttle.note(queue, count)
                times[queue] = queue.virtual_time()
        return blocked

    def _may_grow(self, queue: OwnerQueue, times: dict[OwnerQueue, VirtualTime]) -> bool:
        """Whether a queue may start another sequence: not if it would only slow those who are owed more."""
        few = self.limits.free_rows
        return (
            len(queue.running) < few or running_behind(times[queue], times.items(), few) < _SATURATION * few
        )

    def _next_ready(self, queue: OwnerQueue) -> tuple[Sequence, ResumePoint] | None:
        lacking_pixels = 0
        for one in queue.waiting:
            if (images := one.images) and images.awaits_pixels:
                lacking_pixels += 1
                continue
            if images and not images.has_memory and lacking_pixels >= _IMAGE_PROMPTS_AHEAD:
                continue
            if (one.load and not one.load.is_over) or (one.will_be_retained and self.caches.tiers.is_behind):
                continue
            resume_point = self.caches.resume_point_of(one)
            one.load = self._load_that_brings(absent[0]) if (absent := resume_point.absent) else None
            if one.load:
                continue
            if not images or images.prepare(resume_point.offset):
                return one, resume_point
            lacking_pixels += 1
        return None

    def _admit(self, sequence: Sequence, resume_point: ResumePoint, step: ScheduledStep) -> bool:
        if max(lacking := self._lacking(sequence, resume_point)) > 0:
            needed = [1, *self.caches.needed(sequence, resume_point)]
            victims = self.shares.victims_for(sequence, needed, lacking)
            for victim in victims:
                self._preempt(victim)
                self.shares.queues[victim.scheduling].serve(-step.drop(victim))
            if not victims or max(self._lacking(sequence, resume_point)) > 0:
                return False
        self.caches.open(sequence, resume_point)
        sequence.peer_pages = None
        if sequence.images:
            sequence.images.open(resume_point.offset)
        if sequence.matcher:
            sequence.matcher.start()
        queue = self.shares.queues[sequence.scheduling]
        queue.waiting.remove(sequence)
        queue.running.append(sequence)
        self.running.append(sequence)
        self._throttle.note(queue, 0)
        return True

    def _lacking(self, sequence: Sequence, resume_point: ResumePoint) -> list[int]:
        slots = len(self.running) + 1 - self.limits.max_running
        return [slots, *self.caches.shortfall(sequence, resume_point)]

    def _load_that_brings(self, block: StoredPage | RemotePage) -> PageLoad | None:
        return next((one.load for one in self.running if one.load and block in one.load.blocks), None)

    def _end_load(self, sequence: Sequence, load: PageLoad) -> None:
        """Ends a load. If part is missing the sequence is queued again, and then avoids a stuck disk."""
        sequence.load, sequence.may_load = None, load.is_over
        is_whole = self.caches.end_load(load)
        if load.remote_pages:
            sequence.transfer = "done" if is_whole else "failed"
        if not is_whole:
            self._stop(sequence)
            self.add_first([sequence])

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.shares.queues[sequence.scheduling].running.remove(sequence)
        if sequence.load:
            self.caches.end_load(sequence.load)
            sequence.load = None
        self.caches.close(sequence)
        if sequence.images:
            sequence.images.close()
        sequence.running_chunks.clear()
        sequence.drafts.clear()

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.add_first([sequence])
        self.preemptions += 1


def _is_stuck(load: PageLoad) -> bool:
    return time.monotonic() - load.progressed_at > DISK_TIMEOUT_SECONDS
