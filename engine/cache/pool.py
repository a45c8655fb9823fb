from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile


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

    @property
    def free_blocks(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def filled_blocks(self) -> int:
        return self.block_count - len(self._blank)

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def lookup(self, hashes: list[bytes]) -> list[int]:
        """The cached blocks for the longest prefix of `hashes`."""
        return [self._block_by_hash[found] for found in takewhile(self._block_by_hash.__contains__, hashes)]

    def shortfall(self, fresh: int, cached: Sequence[int]) -> int:
        """The blocks that `acquire` would lack."""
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

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full, computed block for reuse. Of two with the same content, the first stays."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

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
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
