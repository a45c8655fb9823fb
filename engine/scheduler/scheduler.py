import time
from collections import deque
from collections.abc import Sequence as Items

from engine.cache.hashing import HashChain
from engine.cache.pool import BlockPool
from engine.cache.tiers import PATIENCE_SECONDS, Tiers
from engine.cache.transfers import Kept, Load
from engine.scheduler.sequence import Chunk, Sequence


class Scheduler:
    """Spends each step's token budget on moving sequences' computed tokens toward their length.

    Running sequences go first, oldest first, and the youngest gives way when blocks run out. So the
    oldest always advances, and as any one sequence fits the pool, all of them finish. One whose blocks are
    coming back from RAM or disk, or whose grammar is behind, has its place but sits the steps out.
    """

    def __init__(self, pool: BlockPool, tiers: Tiers, *, token_budget: int, max_running: int) -> None:
        self.pool = pool
        self.tiers = tiers
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._token_budget = token_budget
        self._max_running = max_running

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def add_first(self, sequences: list[Sequence]) -> None:
        self.waiting.extendleft(reversed(sequences))

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        if sequence.load and sequence.blocks:
            self._end_load(sequence, sequence.load)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
        sequence.running_chunks.clear()

    @property
    def can_work_ahead(self) -> bool:
        """Whether a step can be scheduled before the last has ended: it must not have to preempt."""
        return self.pool.free_blocks >= len(self.running) and not any(
            one.needs_its_tokens and one.scheduled == len(one.tokens) for one in self.running
        )

    def schedule(self) -> list[Chunk]:
        for sequence in self.running:
            if (load := sequence.load) and (load.is_over or _is_stuck(load)):
                self._end_load(sequence, load)
        chunks: list[Chunk] = []
        budget, place = self._token_budget, 0
        while budget and (place < len(self.running) or self._admit_next()):
            sequence = self.running[place]
            if not self._grow(sequence):
                self._preempt(self.running[-1])
                continue
            place += 1
            if not sequence.sits_out:
                count = min(sequence.expected_length - (start := sequence.scheduled), budget)
                chunks.append(Chunk(sequence, start, start + count))
                sequence.running_chunks.append(chunks[-1])
                budget -= count
        return chunks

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

    def reusable(self, tokens: list[int], hashes: HashChain) -> tuple[list[int], list[Kept]]:
        """The leading blocks that are on the device, and those after them that are kept elsewhere."""
        # The last token is always computed, because its logits are needed.
        wanted = hashes.blocks(tokens, 0, (len(tokens) - 1) // self.pool.block_size)
        cached = self.pool.lookup(wanted)
        return cached, self.tiers.leading(wanted[len(cached) :])

    def _admit_next(self) -> bool:
        for sequence in self.waiting if len(self.running) < self._max_running else ():
            if (sequence.load and not sequence.load.is_over) or (
                sequence.will_be_kept and self.tiers.is_behind
            ):
                continue
            cached, kept = self.reusable(sequence.tokens, sequence.hashes)
            sequence.load = self._load_that_brings(kept[0]) if kept else None
            if not sequence.load:
                return self._admit(sequence, cached, kept)
        return False

    def _admit(self, sequence: Sequence, cached: list[int], kept: list[Kept]) -> bool:
        # Blocks for the whole prompt at once: half a prefill that cannot go on would be wasted.
        blocks = self._acquire(self.pool.blocks_for(len(sequence.tokens)) - len(cached), cached)
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = len(cached) * self.pool.block_size
        if kept:
            sequence.load = self.tiers.load(kept, blocks[len(cached) : len(cached) + len(kept)])
        self.waiting.remove(sequence)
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

    def _grow(self, sequence: Sequence) -> bool:
        if missing := self.pool.blocks_for(sequence.expected_length) - len(sequence.blocks):
            blocks = self._acquire(missing)
            if blocks is None:
                return False
            sequence.blocks += blocks
        return True

    def _acquire(self, fresh: int, cached: Items[int] = ()) -> list[int] | None:
        if blocks := self.pool.acquire(fresh, cached):
            self.tiers.before_overwriting(blocks[len(cached) :])
        return blocks

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add_first([sequence])
        self.preemptions += 1


def _is_stuck(load: Load) -> bool:
    return time.monotonic() - load.progressed_at > PATIENCE_SECONDS
