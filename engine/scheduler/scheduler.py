import time

from engine.cache.caches import Caches, Resumption
from engine.cache.kinds.base import Named
from engine.cache.tiers import PATIENCE_SECONDS
from engine.cache.transfers import Borrowed, Kept, Load
from engine.errors import TooLateError
from engine.scheduler.pace import Pace
from engine.scheduler.sequence import Chunk, Sequence
from engine.scheduler.shares import Flow, Shares, Turn, may_pass, running_behind
from engine.scheduler.step import Step

_SATURATION = 2.5  # times the free rows: more streams than that only slow each other down


class Scheduler:
    """Spends each step's token budget on moving sequences' computed tokens toward their length.

    Every stream gets its token. The rest goes to prompts, flow by flow in turn, and oldest first in each.
    When slots or pages run out, the flow that is furthest over its share gives up its youngest. As any one
    sequence fits the pools, all of them finish. One whose pages are coming from RAM, disk or a peer, or whose
    grammar is behind, has its place but sits the steps out.
    """

    def __init__(self, caches: Caches, pace: Pace) -> None:
        self.caches = caches
        self.pace = pace
        sizes = [pace.max_running, *(pool.block_count for pool in caches.pools)]
        self.shares = Shares(sizes, lambda sequence: [1, *caches.held(sequence)])
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Or raise `TooLateError`."""
        self.shares.join(sequence.standing).waiting.append(sequence)
        if self.pace.first_token_seconds:
            sequence.expected_reuse = self.caches.resumption_of(sequence).offset
            pool_tokens = self.caches.pools[0].block_count * self.caches.block_size
            if seconds := self.pace.lateness(sequence, self.shares, pool_tokens):
                self.remove(sequence)
                raise TooLateError(seconds)

    def add_first(self, sequences: list[Sequence]) -> None:
        """Their tokens were computed a moment ago, so they are likely to be in the cache."""
        for sequence in reversed(sequences):
            sequence.expected_reuse = len(sequence.tokens) - 1
            self.shares.join(sequence.standing).waiting.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        flow = self.shares.flows[sequence.standing]
        if sequence.blocks:
            self._stop(sequence)
        else:
            flow.waiting.remove(sequence)
        self.shares.leave_if_idle(flow)

    @property
    def can_work_ahead(self) -> bool:
        """Whether a step can be scheduled before the last has ended: it must not have to preempt."""
        return self.caches.can_grow(self.running) and not any(
            one.needs_its_tokens and one.scheduled == len(one.tokens) for one in self.running
        )

    def schedule(self) -> Step:
        for sequence in list(self.running):
            if sequence.blocks and (load := sequence.load) and (load.is_over or _is_stuck(load)):
                self._end_load(sequence, load)
            while sequence.blocks and not self.caches.grow(sequence):
                self._preempt(self.shares.furthest_over())
        self.shares.bound_credit()
        step, blocked = Step(self.pace), None
        flows = sorted(self.shares.flows.values(), key=lambda flow: (flow.lane, flow.served))
        for own in ([one for one in flows if not one.is_spare], [one for one in flows if one.is_spare]):
            prompts = {
                flow: [one for one in flow.running if not (one.is_decoding or one.sits_out)] for flow in own
            }
            for flow in own:
                flow.serve(sum(step.add(one) for one in flow.running if one.is_decoding and not one.sits_out))
            blocked = self._add_prompts(step, prompts, blocked)
        self.caches.begin(step.chunks)
        return step

    def make_room_for_draft(self, sequence: Sequence) -> bool:
        return self.caches.grow(sequence, len(sequence.drafts) + 1)

    def accept_draft(self, chunk: Chunk) -> Chunk:
        """The chunk of the token after this one, which was computed as a draft."""
        self.shares.flows[chunk.sequence.standing].serve(1)
        return Chunk(chunk.sequence, chunk.stop, chunk.stop + 1)

    def take_back(self, chunk: Chunk) -> bool:
        """From the device. Whether it still counts, as it does unless its sequence was removed meanwhile."""
        running = chunk.sequence.running_chunks
        if is_current := bool(running) and running[0] is chunk:
            del running[0]
        return is_current

    def commit(self, chunk: Chunk) -> Named:
        """Note that `chunk` was computed. Returns the pages that its sequence no longer holds."""
        chunk.sequence.computed = chunk.stop
        return self.caches.commit(chunk)

    def _add_prompts(
        self, step: Step, running: dict[Flow, list[Sequence]], blocked: Turn | None
    ) -> Turn | None:
        """`blocked`, and the result, is the first turn whose request did not fit."""
        contenders = [flow for flow, own in running.items() if own or flow.waiting]
        turns = {flow: flow.turn() for flow in running} if contenders else {}
        while contenders:
            flow = min(contenders, key=turns.__getitem__)
            sequence = running[flow].pop(0) if running[flow] else None
            may_admit = not sequence and may_pass(turns[flow], blocked) and self._may_grow(flow, turns)
            if (
                may_admit
                and flow.waiting
                and step.room_for(flow.waiting[0])
                and (ready := self._next_ready(flow))
            ):
                sequence = ready[0] if self._admit(*ready, step) else None
                blocked = blocked or (None if sequence else turns[flow])
            if not sequence:
                contenders.remove(flow)
            elif sequence.blocks and not sequence.sits_out:
                flow.serve(step.add(sequence))
                turns[flow] = flow.turn()
        return blocked

    def _may_grow(self, flow: Flow, turns: dict[Flow, Turn]) -> bool:
        """Beside enough streams of those who are owed more, another would only take from them."""
        few = self.pace.free_rows
        return len(flow.running) < few or running_behind(turns[flow], turns.items(), few) < _SATURATION * few

    def _next_ready(self, flow: Flow) -> tuple[Sequence, Resumption] | None:
        for one in flow.waiting:
            if (one.load and not one.load.is_over) or (one.will_be_kept and self.caches.tiers.is_behind):
                continue
            resumption = self.caches.resumption_of(one)
            one.load = self._load_that_brings(absent[0]) if (absent := resumption.absent) else None
            if not one.load:
                return one, resumption
        return None

    def _admit(self, sequence: Sequence, resumption: Resumption, step: Step) -> bool:
        if max(lacking := self._lacking(sequence, resumption)) > 0:
            needed = [1, *self.caches.needed(sequence, resumption)]
            victims = self.shares.victims_for(sequence, needed, lacking)
            for victim in victims:
                self._preempt(victim)
                self.shares.flows[victim.standing].serve(-step.drop(victim))
            if not victims or max(self._lacking(sequence, resumption)) > 0:
                return False
        self.caches.open(sequence, resumption)
        sequence.offer = None
        flow = self.shares.flows[sequence.standing]
        flow.waiting.remove(sequence)
        flow.running.append(sequence)
        self.running.append(sequence)
        return True

    def _lacking(self, sequence: Sequence, resumption: Resumption) -> list[int]:
        return [len(self.running) + 1 - self.pace.max_running, *self.caches.shortfall(sequence, resumption)]

    def _load_that_brings(self, block: Kept | Borrowed) -> Load | None:
        return next((one.load for one in self.running if one.load and block in one.load.blocks), None)

    def _end_load(self, sequence: Sequence, load: Load) -> None:
        """If some did not arrive, it begins again from what there is. A disk that is stuck is not asked."""
        sequence.load, sequence.may_load = None, load.is_over
        is_whole = self.caches.end_load(load)
        if load.loan:
            sequence.transfer = "done" if is_whole else "failed"
        if not is_whole:
            self._stop(sequence)
            self.add_first([sequence])

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.shares.flows[sequence.standing].running.remove(sequence)
        if sequence.load:
            self.caches.end_load(sequence.load)
            sequence.load = None
        self.caches.close(sequence)
        sequence.running_chunks.clear()
        sequence.drafts.clear()

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.add_first([sequence])
        self.preemptions += 1


def _is_stuck(load: Load) -> bool:
    return time.monotonic() - load.progressed_at > PATIENCE_SECONDS
