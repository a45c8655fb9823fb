from collections import deque

from engine.cache.hashing import HashChain
from engine.cache.pool import BlockPool
from engine.scheduler.sequence import Chunk, Sequence


class Scheduler:
    """Spends each step's token budget on moving sequences' computed tokens toward their length.

    Running sequences go first, oldest first, and the youngest gives way when blocks run out. So the
    oldest always advances, and as any one sequence fits the pool, all of them finish.
    """

    def __init__(self, pool: BlockPool, *, token_budget: int, max_running: int) -> None:
        self.pool = pool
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
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self._token_budget
        while budget and (len(chunks) < len(self.running) or self._admit_next()):
            sequence = self.running[len(chunks)]
            if not self._grow(sequence):
                self._preempt(self.running[-1])
                continue
            count = min(len(sequence.tokens) - sequence.computed, budget)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            budget -= count
        return chunks

    def commit(self, chunk: Chunk) -> None:
        """Note that `chunk` was computed, and offer the blocks that it filled for reuse."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        first, stop = chunk.start // self.pool.block_size, chunk.stop // self.pool.block_size
        for index, block_hash in enumerate(sequence.hashes.blocks(sequence.tokens, first, stop), first):
            self.pool.publish(sequence.blocks[index], block_hash)

    def cached_blocks(self, tokens: list[int], hashes: HashChain) -> list[int]:
        # The last token is always computed, because its logits are needed.
        return self.pool.lookup(hashes.blocks(tokens, 0, (len(tokens) - 1) // self.pool.block_size))

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        sequence = self.waiting[0]
        cached = self.cached_blocks(sequence.tokens, sequence.hashes)
        # Blocks for the whole prompt at once: half a prefill that cannot go on would be wasted.
        blocks = self.pool.acquire(self.pool.blocks_for(len(sequence.tokens)) - len(cached), cached)
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = len(cached) * self.pool.block_size
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        if missing := self.pool.blocks_for(len(sequence.tokens)) - len(sequence.blocks):
            blocks = self.pool.acquire(missing)
            if blocks is None:
                return False
            sequence.blocks += blocks
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add_first([sequence])
        self.preemptions += 1
