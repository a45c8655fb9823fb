"""All of a model's caches as one, so that the scheduler need not know which kinds there are."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from saltgate.engine.cache.hashing import HashChain
from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.cache.kinds.base import Cache, PagesByHash
from saltgate.engine.cache.kinds.blocks import FullCache, WindowCache
from saltgate.engine.cache.kinds.states import StateCache
from saltgate.engine.cache.pool import BlockPool, SnapshotPool
from saltgate.engine.cache.sequence import CachedSequence, ChunkBounds
from saltgate.engine.cache.tiers import Tiers
from saltgate.engine.cache.transfers import OnDevice, PageLoad, RemotePage, StoredPage, kind_of
from saltgate.engine.messages import RetainedRange


class Tail(NamedTuple):
    """The pages that one cache needs to resume a sequence. Each `None` stands for the next of `absent`."""

    pages: list[int | None]
    absent: list[StoredPage | RemotePage]

    @property
    def on_device(self) -> list[int]:
        return [page for page in self.pages if page is not None]


class ResumePoint(NamedTuple):
    """The `offset` at which a sequence can start from the cache, and each cache's pages for that.

    Its first `known_tokens` were computed before. If they reach past `offset`, prefixes branch there.
    """

    offset: int
    known_tokens: int
    tails: list[Tail]

    @property
    def absent(self) -> list[StoredPage | RemotePage]:
        return [page for tail in self.tails for page in tail.absent]


class Caches:
    """One cache for each kind in `page_counts`, which begins with "full" and is in the tiers' order."""

    def __init__(
        self,
        page_counts: Mapping[CacheKind, int],
        tiers: Tiers,
        *,
        block_size: int,
        token_budget: int,
        window: int = 0,
    ) -> None:
        makers: dict[CacheKind, Callable[[int, int], Cache]] = {
            "full": lambda kind, count: FullCache(kind, BlockPool(count, block_size)),
            "window": lambda kind, count: WindowCache(
                kind, BlockPool(count, block_size), token_budget, window
            ),
            "state": lambda kind, count: StateCache(kind, SnapshotPool(count, block_size)),
        }
        self.tiers = tiers
        self.block_size = block_size
        self._caches = [makers[name](kind, count) for kind, (name, count) in enumerate(page_counts.items())]
        self.pools = [cache.pool for cache in self._caches]

    def find(
        self,
        tokens: list[int],
        hashes: HashChain,
        reusable: int,
        retained: Sequence[RetainedRange] = (),
        *,
        may_load: bool = True,
        offered: Container[bytes] = (),
    ) -> ResumePoint:
        """Finds the furthest resume point within `reusable` tokens that skips no unstored `retained` page."""
        block_hashes = hashes.blocks(tokens, 0, reusable // self.block_size)
        full, *others = self._caches
        stored = self.tiers.stored if may_load else {}

        def exists(cache: Cache, name: bytes) -> bool:
            return cache.pool.has(name) or name in stored or name in offered

        known = len(list(takewhile(full.pool.has, block_hashes)))  # the quick way, for as long as it goes
        known += len(list(takewhile(partial(exists, full), block_hashes[known:])))
        counts: Sequence[int] = range(known + 1)
        for cache in others:
            skippable = block_hashes[: min([known, *self._limits(cache, block_hashes, retained)])]
            own = {0, *cache.resumable(skippable, partial(exists, cache))}
            counts = [count for count in counts if count in own]
        offset = counts[-1] * self.block_size
        tails = [self._tail(cache, block_hashes, offset, stored) for cache in self._caches]
        return ResumePoint(offset, known * self.block_size, tails)

    def resume_point_of(self, sequence: CachedSequence) -> ResumePoint:
        offered = sequence.peer_pages.names if sequence.peer_pages else ()
        return self.find(
            sequence.tokens,
            sequence.hashes,
            sequence.reusable,
            sequence.retained,
            may_load=sequence.may_load,
            offered=offered,
        )

    def tail_names(self, sequence: CachedSequence, offset: int) -> set[bytes]:
        """The names of the pages that it takes to resume the sequence at `offset`."""
        return {name for cache in self._caches for name in cache.names(sequence, cache.tail(offset))}

    def send_to_peer(self, names: list[bytes], send: Callable[[Iterator[bytes]], None]) -> None:
        """Has a thread `send` the named pages, up to the first missing one. None is evicted meanwhile."""
        pages = list(filter(None, takewhile(bool, map(self._locate, names))))
        held: list[list[int]] = [[] for _ in self.pools]
        for one in pages:
            if isinstance(one, OnDevice):
                held[one.kind].append(one.page)
        for pool, own in zip(self.pools, held, strict=True):
            pool.acquire(0, own)
        self.tiers.transfers.send_to_peer(pages, send, partial(self._release, held))

    def needed(self, sequence: CachedSequence, resume_point: ResumePoint) -> list[int]:
        """For each cache, the number of pages that the sequence needs to start from `resume_point`."""
        return [cache.needed(sequence, resume_point.offset) for cache in self._caches]

    def shortfall(self, sequence: CachedSequence, resume_point: ResumePoint) -> list[int]:
        lacking = []
        for cache, tail in zip(self._caches, resume_point.tails, strict=True):
            fresh = cache.needed(sequence, resume_point.offset) - len(cached := tail.on_device)
            lacking.append(cache.pool.shortfall(fresh + cache.spare_pages, cached))
        return lacking

    def held(self, sequence: CachedSequence) -> list[int]:
        return [cache.held(sequence) for cache in self._caches]

    def open(self, sequence: CachedSequence, resume_point: ResumePoint) -> None:
        """Gives a sequence its pages, which must be available, and starts a `load` of any off the device."""
        sequence.computed, targets = resume_point.offset, []
        for cache, tail in zip(self._caches, resume_point.tails, strict=True):
            cached = tail.on_device
            acquired = self._acquire(cache, cache.needed(sequence, resume_point.offset) - len(cached), cached)
            assert acquired
            fresh = iter(acquired[len(cached) :])
            pages = [next(fresh) if page is None else page for page in tail.pages]
            targets += [page for page, found in zip(pages, tail.pages, strict=True) if found is None]
            cache.open(sequence, [*pages, *fresh], resume_point.known_tokens)
        sequence.load = self._load(sequence, resume_point.absent, targets) if targets else None

    def end_load(self, load: PageLoad) -> bool:
        """Stops a load and offers its pages for reuse. Returns whether all of them arrived."""
        load.end()
        for stored, page in zip(load.blocks[: load.restored], load.targets, strict=False):
            self.pools[stored.kind].publish(page, stored.block_hash)
        return load.restored == len(load.blocks)

    def can_grow(self, sequences: Sequence[CachedSequence]) -> bool:
        return all(
            sum(cache.lacking(one, 0) for one in sequences) <= cache.pool.free_blocks
            for cache in self._caches
        )

    def grow(self, sequence: CachedSequence, drafts: int = 0) -> bool:
        for cache in self._caches:
            if count := cache.lacking(sequence, drafts):
                if not (pages := self._acquire(cache, count)):
                    return False
                cache.grow(sequence, drafts, pages)
        return True

    def begin(self, chunks: Sequence[ChunkBounds]) -> None:
        for cache in self._caches:
            cache.begin(chunks, partial(self._acquire, cache, 1))

    def commit(self, chunk: ChunkBounds) -> PagesByHash:
        """Records a computed chunk. Returns the pages that it released, which last until the next step."""
        passed = PagesByHash()
        for cache in self._caches:
            passed |= cache.commit(chunk)
        return passed

    def roll_back(self, sequence: CachedSequence) -> None:
        for cache in self._caches:
            cache.roll_back(sequence)

    def computed(self, sequence: CachedSequence) -> PagesByHash:
        return {name: page for cache in self._caches for name, page in cache.computed(sequence).items()}

    def names(self, sequence: CachedSequence, extent: RetainedRange) -> list[bytes]:
        return [name for cache in self._caches for name in cache.names(sequence, cache.pages_of(extent))]

    def close(self, sequence: CachedSequence) -> None:
        for cache in self._caches:
            cache.close(sequence)
        sequence.blocks, sequence.window_blocks, sequence.state, sequence.computed = [], [], None, 0

    def _limits(
        self, cache: Cache, block_hashes: list[bytes], retained: Sequence[RetainedRange]
    ) -> Iterator[int]:
        for pages in map(cache.pages_of, retained):
            names = enumerate(cache.tagged(block_hashes[pages.start : pages.stop]), pages.start)
            yield from (index + cache.reach for index, name in names if name not in self.tiers.stored)

    def _tail(
        self, cache: Cache, block_hashes: list[bytes], offset: int, stored: Mapping[bytes, StoredPage]
    ) -> Tail:
        names = cache.tagged(block_hashes[(wanted := cache.tail(offset)).start : wanted.stop])
        pages = list(map(cache.pool.find, names))
        absent = (name for name, page in zip(names, pages, strict=True) if page is None)
        return Tail(pages, [stored.get(name) or RemotePage(name) for name in absent] if None in pages else [])

    def _load(
        self, sequence: CachedSequence, absent: list[StoredPage | RemotePage], targets: list[int]
    ) -> PageLoad:
        names = [one.block_hash for one in absent if isinstance(one, RemotePage)]
        remote_pages = sequence.peer_pages.fetch_remote(names) if sequence.peer_pages and names else None
        self.tiers.transfers.load(load := PageLoad(absent, targets, remote_pages))
        return load

    def _locate(self, name: bytes) -> StoredPage | OnDevice | None:
        if (kind := kind_of(name)) >= len(self.pools):
            return None
        page = self.pools[kind].find(name)
        return self.tiers.stored.get(name) if page is None else OnDevice(kind, page)

    def _release(self, held: list[list[int]]) -> None:
        for pool, pages in zip(self.pools, held, strict=True):
            pool.release(pages)

    def _acquire(self, cache: Cache, fresh: int, cached: Sequence[int] = ()) -> list[int] | None:
        if pages := cache.pool.acquire(fresh, cached):
            self.tiers.before_overwriting(cache.kind, pages[len(cached) :])
        return pages
