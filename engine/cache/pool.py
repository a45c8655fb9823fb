"""Pools of device pages, with reference counts and eviction."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Hands out KV blocks. One that nobody uses keeps its content until its space is needed."""

    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count
        self.block_size = block_size
        self._users = [0] * block_count
        # A stack, so that memory which was never needed is never touched.
        self._blank = list(reversed(range(block_count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.has, self.find = self._block_by_hash.__contains__, self._block_by_hash.get

    @property
    def free_blocks(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def filled_blocks(self) -> int:
        return self.block_count - len(self._blank)

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def shortfall(self, fresh: int, cached: Sequence[int]) -> int:
        """The number of blocks that `acquire` would lack."""
        return fresh + sum(block in self._evictable for block in cached) - self.free_blocks

    def acquire(self, fresh: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Take the `cached` blocks and `fresh` more: all of them, or nothing."""
        if self.shortfall(fresh, cached) > 0:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = [*cached, *(self._blank.pop() if self._blank else self._evict() for _ in range(fresh))]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Offer a full, computed block for reuse. Of two with the same content, the first stays."""
        if is_first := block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
        return is_first

    def release(self, blocks: list[int]) -> None:
        # Tail first: a block is of no use without those before it, so it should be evicted before them.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        return self._forget(next(iter(self._evictable)))

    def _forget(self, block: int) -> int:
        self._evictable.pop(block, None)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block


class SnapshotPool(BlockPool):
    """A pool of state snapshots, which evicts the one that saves least compute (GreedyDual).

    A snapshot is worth the tokens that it stands for, times its uses. Each eviction raises the floor from
    which later uses count, so that none stays for ever.
    """

    def __init__(self, block_count: int, block_size: int) -> None:
        super().__init__(block_count, block_size)
        self._uses = [0] * block_count
        self._worth = [0] * block_count
        self._floor = 0

    def credit(self, page: int, tokens: int) -> None:
        """Counts a use of the snapshot after `tokens`: it was just taken, or resumed from."""
        self._uses[page] += 1
        self._worth[page] = self._floor + self._uses[page] * tokens

    def withdraw(self, name: bytes) -> None:
        """Frees a snapshot that a later one has replaced, unless a sequence has resumed from it."""
        if (page := self.find(name)) is not None and not self._users[page] and self._uses[page] == 1:
            self._blank.append(self._forget(page))

    def acquire(self, fresh: int, cached: Sequence[int] = ()) -> list[int] | None:
        pages = super().acquire(fresh, cached)
        for page in (pages or [])[len(cached) :]:
            self._uses[page] = 0
        return pages

    def _evict(self) -> int:
        page = min(self._evictable, key=self._worth.__getitem__)
        self._floor = max(self._floor, self._worth[page])
        return self._forget(page)
