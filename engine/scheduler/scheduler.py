import time
from collections.abc import Sequence as Items

from engine.cache.hashing import HashChain
from engine.cache.pool import BlockPool
from engine.cache.tiers import PATIENCE_SECONDS, Tiers
from engine.cache.transfers import Kept, Load
from engine.errors import TooLateError
from engine.scheduler.pace import Pace
from engine.scheduler.sequence import Chunk, Sequence
from engine.scheduler.shares import Flow, Shares, Turn, may_pass, running_behind
from engine.scheduler.step import Step

_SATURATION = 2.5  # times the free rows: more streams than that only slow each other down


class Scheduler:
    """Spends each step's token budget on moving sequences' computed tokens toward their length.

    Every stream gets its token. The rest goes to prompts, flow by flow in turn, and oldest first in each.
    When slots or blocks run out, the flow that is furthest over its share gives up its youngest. As any one
    sequence fits the pool, all of them finish. One whose blocks are coming back from RAM or disk, or whose
    grammar is behind, has its place but sits the steps out.
    """

    def __init__(self, pool: BlockPool, tiers: Tiers, pace: Pace) -> None:
        self.pool = pool
        self.tiers = tiers
        self.pace = pace
        self.shares = Shares(pace.max_running, pool.block_count)
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Or raise `TooLateError`."""
        self.shares.join(sequence.standing).waiting.append(sequence)
        if self.pace.first_token_seconds:
            sequence.expected_reuse = self.reusable_tokens(sequence.tokens, sequence.hashes)
            if seconds := self.pace.lateness(
                sequence, self.shares, self.pool.block_count * self.pool.block_size
            ):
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
        return self.pool.free_blocks >= len(self.running) and not any(
            one.needs_its_tokens and one.scheduled == len(one.tokens) for one in self.running
        )

    def schedule(self) -> Step:
        for sequence in list(self.running):
            if sequence.blocks and (load := sequence.load) and (load.is_over or _is_stuck(load)):
                self._end_load(sequence, load)
            while sequence.blocks and not self._grow(sequence, sequence.expected_length):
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
        return step

    def make_room_for_draft(self, sequence: Sequence) -> bool:
        return self._grow(sequence, len(sequence.tokens) + len(sequence.drafts) + 1)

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

    def commit(self, chunk: Chunk) -> None:
        """Note that `chunk` was computed, and offer the blocks that it filled for reuse."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        first, stop = chunk.start // self.pool.block_size, chunk.stop // self.pool.block_size
        for index, block_hash in enumerate(sequence.hashes.blocks(sequence.tokens, first, stop), first):
            self.pool.publish(sequence.blocks[index], block_hash)

    def reusable_tokens(self, tokens: list[int], hashes: HashChain) -> int:
        cached, kept = self._reusable(tokens, hashes)
        return (len(cached) + len(kept)) * self.pool.block_size

    def _reusable(self, tokens: list[int], hashes: HashChain) -> tuple[list[int], list[Kept]]:
        """The leading blocks that are on the device, and those after them that are kept elsewhere."""
        # The last token is always computed, because its logits are needed.
        wanted = hashes.blocks(tokens, 0, (len(tokens) - 1) // self.pool.block_size)
        cached = self.pool.lookup(wanted)
        return cached, self.tiers.leading(wanted[len(cached) :])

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

    def _next_ready(self, flow: Flow) -> tuple[Sequence, list[int], list[Kept]] | None:
        for sequence in flow.waiting:
            if (sequence.load and not sequence.load.is_over) or (
                sequence.will_be_kept and self.tiers.is_behind
            ):
                continue
            cached, kept = self._reusable(sequence.tokens, sequence.hashes)
            sequence.load = self._load_that_brings(kept[0]) if kept else None
            if not sequence.load:
                return sequence, cached, kept
        return None

    def _admit(self, sequence: Sequence, cached: list[int], kept: list[Kept], step: Step) -> bool:
        # Blocks for the whole prompt at once: half a prefill that cannot go on would be wasted.
        needed = self.pool.blocks_for(len(sequence.tokens))
        slots, lacking = (
            len(self.running) + 1 - self.pace.max_running,
            self.pool.shortfall(needed - len(cached), cached),
        )
        if slots > 0 or lacking > 0:
            for victim in self.shares.victims_for(sequence, slots=slots, blocks=lacking, own_blocks=needed):
                self._preempt(victim)
                self.shares.flows[victim.standing].serve(-step.drop(victim))
        if len(self.running) >= self.pace.max_running or not (
            blocks := self._acquire(needed - len(cached), cached)
        ):
            return False
        sequence.blocks = blocks
        sequence.computed = len(cached) * self.pool.block_size
        if kept:
            sequence.load = self.tiers.load(kept, blocks[len(cached) : len(cached) + len(kept)])
        flow = self.shares.flows[sequence.standing]
        flow.waiting.remove(sequence)
        flow.running.append(sequence)
        self.running.append(sequence)
        return True

    def _load_that_brings(self, block: Kept) -> Load | None:
        return next((one.load for one in self.running if one.load and block in one.load.blocks), None)

    def _end_load(self, sequence: Sequence, load: Load) -> None:
        """What did not arrive is computed."""
        load.end()
        sequence.load = None
        start = sequence.computed
        self.commit(Chunk(sequence, start, start + load.restored * self.pool.block_size))

    def _grow(self, sequence: Sequence, length: int) -> bool:
        if (missing := self.pool.blocks_for(length) - len(sequence.blocks)) > 0:
            blocks = self._acquire(missing)
            if blocks is None:
                return False
            sequence.blocks += blocks
        return True

    def _acquire(self, fresh: int, cached: Items[int] = ()) -> list[int] | None:
        if blocks := self.pool.acquire(fresh, cached):
            self.tiers.before_overwriting(blocks[len(cached) :])
        return blocks

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.shares.flows[sequence.standing].running.remove(sequence)
        if sequence.load:
            self._end_load(sequence, sequence.load)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
        sequence.running_chunks.clear()
        sequence.drafts.clear()

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.add_first([sequence])
        self.preemptions += 1


def _is_stuck(load: Load) -> bool:
    return time.monotonic() - load.progressed_at > PATIENCE_SECONDS
