"""Blocks that are kept until a deadline, in RAM and on disk, whatever the device pool evicts."""

import heapq
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from itertools import islice

from saltgate.engine.cache.files import BlockFiles, CachePartition
from saltgate.engine.cache.room import Room
from saltgate.engine.cache.transfers import Pages, StoredPage, Transfers

DISK_TIMEOUT_SECONDS = 20
"""A disk that makes no progress for this long counts as broken."""

_GRACE_MS = 1000  # for a request that was admitted before the deadline, and is on its way here
_SWEEP_MS = 1000
_RETRIED_AT_ONCE = 256
_LEAST_BACKLOG_BYTES = 256 << 20


def wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


class _Blocks:
    """A set of stored pages that knows its size in bytes, and which was added longest ago."""

    def __init__(self, page_bytes: list[int]) -> None:
        self.bytes = 0
        self._page_bytes = page_bytes
        self._blocks: OrderedDict[StoredPage, None] = OrderedDict()

    def __contains__(self, block: StoredPage) -> bool:
        return block in self._blocks

    def add(self, block: StoredPage) -> None:
        self.discard(block)
        self._blocks[block] = None
        self.bytes += self._page_bytes[block.kind]

    def discard(self, block: StoredPage) -> None:
        if block in self._blocks:
            del self._blocks[block]
            self.bytes -= self._page_bytes[block.kind]

    def pop_oldest(self) -> StoredPage:
        self.discard(block := next(iter(self._blocks)))
        return block


class Tiers:
    """Stores pages until their deadline: all on disk, if there is one, and the latest used in RAM too.

    A stored page takes no place on the device. The scheduler only lets a copy finish before it reuses the
    source. There are `pages` for each kind of cache. Sizes are counted in blocks of `block_bytes`.
    """

    def __init__(
        self,
        pages: Sequence[Pages],
        files: BlockFiles | None,
        *,
        block_bytes: int,
        ram_blocks: int,
        clock: Callable[[], int] = wall_clock_ms,
    ) -> None:
        self.transfers = Transfers(pages, files, self)
        self._has_disk = files is not None
        self._ram_bytes = ram_blocks * block_bytes
        self._backlog_bytes = max(self._ram_bytes, _LEAST_BACKLOG_BYTES)
        self._block_bytes = block_bytes
        self._page_bytes = [one.block_bytes for one in pages]
        self._stored_bytes = 0
        self.clock = clock
        self.stored: dict[bytes, StoredPage] = {}
        self.room = Room(self.stored, self._page_bytes, block_bytes)
        self._partitions: dict[CachePartition, set[StoredPage]] = defaultdict(set)
        self._deadlines: list[tuple[int, bytes]] = []  # a heap, which renewals leave as it is
        self._epochs: dict[str, int] = {}
        self._unwritten = _Blocks(self._page_bytes)
        self._refused: set[StoredPage] = set()  # by the disk, and to be tried again
        self._written_in_ram = _Blocks(self._page_bytes)
        self._copies: dict[tuple[int, int], Future[None]] = {}  # by kind and the device's page
        self._spare_bytes = files.spare_bytes() if files else 0
        self._written_at = time.monotonic()
        self._next_sweep_ms = 0
        for partition, block_hash, until_ms in files.scan() if files else ():
            block = StoredPage(block_hash, partition, until_ms, disk_until_ms=until_ms)
            if block.kind < len(pages):
                self._add(block)

    @property
    def blocks_in_ram(self) -> int:
        return (self._unwritten.bytes + self._written_in_ram.bytes) // self._block_bytes

    @property
    def blocks_on_disk(self) -> int:
        return (self._stored_bytes - self._unwritten.bytes) // self._block_bytes

    @property
    def has_room(self) -> bool:
        """Whether more may be promised: the disk works, and is not full."""
        if not self._has_disk:
            return True
        return self._disk_works and self._spare_bytes > self._unwritten.bytes

    @property
    def is_behind(self) -> bool:
        """Whether so much waits for the disk that prompts which would add to it should wait as well."""
        return self._has_disk and self._disk_works and self._unwritten.bytes >= self._backlog_bytes

    def renew(self, block_hashes: Iterable[bytes], until_ms: int) -> None:
        blocks = [block for block_hash in block_hashes if (block := self.stored.get(block_hash))]
        for block in blocks:
            block.until_ms = max(block.until_ms, until_ms)
        self._renew_files(blocks)

    def store(self, partition: CachePartition, sources: Mapping[bytes, int], until_ms: int) -> None:
        """Starts to copy computed device pages, given by hash, and keeps them until `until_ms`."""
        self.transfers.deliver()  # so that what was just found damaged is saved afresh
        self.renew(sources, until_ms)
        has_no_place = not self._disk_works and self._unwritten.bytes >= self._backlog_bytes
        if has_no_place or partition.epoch < self._epochs.get(partition.owner_hash, 0):
            return
        new = [StoredPage(name, partition, until_ms) for name in sources if name not in self.stored]
        self._await_write(new)
        self.transfers.save(new, [sources[block.block_hash] for block in new])
        for block in new:
            assert block.copying
            self._add(block)
            self._copies[block.kind, sources[block.block_hash]] = block.copying

    def before_overwriting(self, kind: int, device_blocks: Iterable[int]) -> None:
        for block in device_blocks if self._copies else ():
            if copying := self._copies.pop((kind, block), None):
                copying.result()

    def purge(self, epochs: Mapping[str, int]) -> None:
        """Drop what each owner has from before its epoch, and keep no more of that."""
        for owner_hash, epoch in (CachePartition.of(*one) for one in epochs.items()):
            self._epochs[owner_hash] = max(epoch, self._epochs.get(owner_hash, 0))
        for partition in [one for one in self._partitions if one.epoch < self._epochs.get(one.owner_hash, 0)]:
            self._drop(list(self._partitions[partition]))

    def poll(self) -> None:
        """Applies what the threads have done, and expires pages. Those that a request wants stay."""
        self.transfers.deliver()
        while self._written_in_ram.bytes > max(0, self._ram_bytes - self._unwritten.bytes):
            self._written_in_ram.pop_oldest().data = None
        if (now_ms := self.clock()) >= self._next_sweep_ms:
            self._next_sweep_ms = now_ms + _SWEEP_MS
            self._expire(now_ms - _GRACE_MS)
            self.transfers.measure()
            if self._spare_bytes > 0:
                self.transfers.write_files(list(islice(self._refused, _RETRIED_AT_ONCE)))

    def copied(self, batch: list[StoredPage], sources: list[int]) -> None:
        for block, source in zip(batch, sources, strict=True):
            if self._copies.get((block.kind, source)) is block.copying:
                self._copies.pop((block.kind, source), None)
            block.copying = None

    def written(self, block: StoredPage, until_ms: int | None) -> None:
        self._written_at = time.monotonic()
        if block in self._unwritten and until_ms is None:
            self._refused.add(block)
        elif block in self._unwritten and until_ms:
            block.disk_until_ms = until_ms
            self._unwritten.discard(block)
            self._refused.discard(block)
            self._written_in_ram.add(block)
            self._renew_files([block])

    def fetched(self, block: StoredPage, data: bytes | None) -> None:
        if data is None:
            self.went_missing(block)
        elif block.disk_until_ms and not block.is_dropped:
            block.data = data
            self._written_in_ram.add(block)

    def went_missing(self, block: StoredPage) -> None:
        """Rewrites a lost file from RAM, or drops the page so that the next request stores it afresh."""
        if block in self._written_in_ram:
            self._written_in_ram.discard(block)
            block.disk_until_ms = 0
            self._await_write([block])
            self.transfers.write_files([block])
        elif not block.is_dropped and block not in self._unwritten:
            self._drop([block])

    def measured(self, spare_bytes: int) -> None:
        self._spare_bytes = spare_bytes

    @property
    def _disk_works(self) -> bool:
        is_stuck = self._unwritten.bytes and time.monotonic() - self._written_at > DISK_TIMEOUT_SECONDS
        return not (self._has_disk and (self._refused or is_stuck))

    def _await_write(self, blocks: list[StoredPage]) -> None:
        if not self._unwritten.bytes:
            self._written_at = time.monotonic()
        for block in blocks:
            self._unwritten.add(block)

    def _add(self, block: StoredPage) -> None:
        self.room.count(block.partition, [block.block_hash], 1)
        self.stored[block.block_hash] = block
        self._stored_bytes += self._page_bytes[block.kind]
        self._partitions[block.partition].add(block)
        heapq.heappush(self._deadlines, (block.until_ms, block.block_hash))

    def _renew_files(self, blocks: list[StoredPage]) -> None:
        now_ms = self.clock()
        behind = [block for block in blocks if 0 < block.disk_until_ms < block.until_ms]
        for block in behind:
            # A tenth more, so that a busy prefix does not touch its files with every request.
            block.disk_until_ms = block.until_ms + max(0, block.until_ms - now_ms) // 10
        self.transfers.renew(behind)

    def _expire(self, before_ms: int) -> None:
        due = set()
        while self._deadlines and self._deadlines[0][0] <= before_ms:
            if block := self.stored.get(heapq.heappop(self._deadlines)[1]):
                due.add(block)
        spared = self.room.wanted
        expired = {block for block in due if block.until_ms <= before_ms and block.block_hash not in spared}
        for block in due - expired:
            heapq.heappush(self._deadlines, (block.until_ms, block.block_hash))
        self._drop(expired)

    def _drop(self, blocks: Iterable[StoredPage]) -> None:
        by_partition: dict[CachePartition, list[bytes]] = defaultdict(list)
        for block in blocks:
            block.is_dropped = True
            del self.stored[block.block_hash]
            self._stored_bytes -= self._page_bytes[block.kind]
            self._partitions[block.partition].remove(block)
            self._unwritten.discard(block)
            self._refused.discard(block)
            self._written_in_ram.discard(block)
            by_partition[block.partition].append(block.block_hash)
        for partition, block_hashes in by_partition.items():
            self.room.count(partition, block_hashes, -1)
            self.transfers.delete(partition, block_hashes)
            if not self._partitions[partition]:
                del self._partitions[partition]
