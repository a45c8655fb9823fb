"""All of a model's caches as one, so that the scheduler need not know which kinds there are."""

from collections.abc import Callable, Container, Iterator, Mapping
from collections.abc import Sequence as Items
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from engine.cache.hashing import HashChain
from engine.cache.kinds.base import Cache, Named
from engine.cache.kinds.blocks import FullCache, WindowCache
from engine.cache.kinds.states import StateCache
from engine.cache.pool import BlockPool, SnapshotPool
from engine.cache.tiers import Tiers
from engine.cache.transfers import Borrowed, Kept, Load, OnDevice, kind_of
from engine.messages import Keep
from engine.models.plan import CacheKind

if TYPE_CHECKING:
    from engine.scheduler.sequence import Chunk, Sequence


class Tail(NamedTuple):
    """One cache's `pages` to resume from. Where one is `None`, it is the next of those that are `absent`."""

    pages: list[int | None]
    absent: list[Kept | Borrowed]

    @property
    def on_device(self) -> list[int]:
        return [page for page in self.pages if page is not None]


class Resumption(NamedTuple):
    """A sequence can begin at `offset`, from each cache's tail.

    Its first `known_tokens` were computed before. If that is further, prefixes branch there.
    """

    offset: int
    known_tokens: int
    tails: list[Tail]

    @property
    def absent(self) -> list[Kept | Borrowed]:
        return [page for tail in self.tails for page in tail.absent]


class Caches:
    """`page_counts` begins with "full", and is in the order of the tiers' pages."""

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
        keeps: Items[Keep] = (),
        *,
        may_load: bool = True,
        offered: Container[bytes] = (),
    ) -> Resumption:
        """It does not skip what is to be kept and is not kept yet."""
        # The last token is always computed, because its logits are needed.
        block_hashes = hashes.blocks(tokens, 0, (len(tokens) - 1) // self.block_size)
        full, *others = self._caches
        kept = self.tiers.kept if may_load else {}

        def exists(cache: Cache, name: bytes) -> bool:
            return cache.pool.has(name) or name in kept or name in offered

        known = len(list(takewhile(full.pool.has, block_hashes)))  # the quick way, for as long as it goes
        known += len(list(takewhile(partial(exists, full), block_hashes[known:])))
        counts: Items[int] = range(known + 1)
        for cache in others:
            skippable = block_hashes[: min([known, *self._limits(cache, block_hashes, keeps)])]
            own = {0, *cache.resumable(skippable, partial(exists, cache))}
            counts = [count for count in counts if count in own]
        offset = counts[-1] * self.block_size
        tails = [self._tail(cache, block_hashes, offset, kept) for cache in self._caches]
        return Resumption(offset, known * self.block_size, tails)

    def resumption_of(self, sequence: "Sequence") -> Resumption:
        offered = sequence.offer.names if sequence.offer else ()
        return self.find(
            sequence.tokens, sequence.hashes, sequence.keeps, may_load=sequence.may_load, offered=offered
        )

    def tail_names(self, sequence: "Sequence", offset: int) -> set[bytes]:
        """Of the pages that it takes to resume there."""
        return {name for cache in self._caches for name in cache.names(sequence, cache.tail(offset))}

    def lend(self, names: list[bytes], send: Callable[[Iterator[bytes]], None]) -> None:
        """Up to the first that is not here. `send` runs on a thread, and nothing is evicted from under it."""
        pages = list(filter(None, takewhile(bool, map(self._locate, names))))
        held: list[list[int]] = [[] for _ in self.pools]
        for one in pages:
            if isinstance(one, OnDevice):
                held[one.kind].append(one.page)
        for pool, own in zip(self.pools, held, strict=True):
            pool.acquire(0, own)
        self.tiers.transfers.lend(pages, send, partial(self._release, held))

    def needed(self, sequence: "Sequence", resumption: Resumption) -> list[int]:
        """By cache, as are `shortfall` and `held`."""
        return [cache.needed(sequence, resumption.offset) for cache in self._caches]

    def shortfall(self, sequence: "Sequence", resumption: Resumption) -> list[int]:
        lacking = []
        for cache, tail in zip(self._caches, resumption.tails, strict=True):
            fresh = cache.needed(sequence, resumption.offset) - len(cached := tail.on_device)
            lacking.append(cache.pool.shortfall(fresh + cache.spare_pages, cached))
        return lacking

    def held(self, sequence: "Sequence") -> list[int]:
        return [cache.held(sequence) for cache in self._caches]

    def open(self, sequence: "Sequence", resumption: Resumption) -> None:
        """There must be no shortfall. If pages have to come back first, the sequence gets a `load`."""
        sequence.computed, targets = resumption.offset, []
        for cache, tail in zip(self._caches, resumption.tails, strict=True):
            cached = tail.on_device
            acquired = self._acquire(cache, cache.needed(sequence, resumption.offset) - len(cached), cached)
            assert acquired
            fresh = iter(acquired[len(cached) :])
            pages = [next(fresh) if page is None else page for page in tail.pages]
            targets += [page for page, found in zip(pages, tail.pages, strict=True) if found is None]
            cache.open(sequence, [*pages, *fresh], resumption.known_tokens)
        sequence.load = self._load(sequence, resumption.absent, targets) if targets else None

    def end_load(self, load: Load) -> bool:
        """Whether all of it arrived."""
        load.end()
        for kept, page in zip(load.blocks[: load.restored], load.targets, strict=False):
            self.pools[kept.kind].publish(page, kept.block_hash)
        return load.restored == len(load.blocks)

    def can_grow(self, sequences: list["Sequence"]) -> bool:
        return all(
            sum(cache.lacking(one, 0) for one in sequences) <= cache.pool.free_blocks
            for cache in self._caches
        )

    def grow(self, sequence: "Sequence", drafts: int = 0) -> bool:
        for cache in self._caches:
            if count := cache.lacking(sequence, drafts):
                if not (pages := self._acquire(cache, count)):
                    return False
                cache.grow(sequence, drafts, pages)
        return True

    def begin(self, chunks: list["Chunk"]) -> None:
        for cache in self._caches:
            cache.begin(chunks, partial(self._acquire, cache, 1))

    def commit(self, chunk: "Chunk") -> Named:
        """Returns the pages that its sequence let go of. They hold what they do until the next step."""
        passed = Named()
        for cache in self._caches:
            passed |= cache.commit(chunk)
        return passed

    def roll_back(self, sequence: "Sequence") -> None:
        for cache in self._caches:
            cache.roll_back(sequence)

    def computed(self, sequence: "Sequence") -> Named:
        return {name: page for cache in self._caches for name, page in cache.computed(sequence).items()}

    def names(self, sequence: "Sequence", keep: Keep) -> list[bytes]:
        return [name for cache in self._caches for name in cache.names(sequence, cache.pages_of(keep))]

    def close(self, sequence: "Sequence") -> None:
        for cache in self._caches:
            cache.close(sequence)
        sequence.blocks, sequence.window_blocks, sequence.state, sequence.computed = [], [], None, 0

    def _limits(self, cache: Cache, block_hashes: list[bytes], keeps: Items[Keep]) -> Iterator[int]:
        for pages in map(cache.pages_of, keeps):
            names = enumerate(cache.tagged(block_hashes[pages.start : pages.stop]), pages.start)
            yield from (index + cache.reach for index, name in names if name not in self.tiers.kept)

    def _tail(self, cache: Cache, block_hashes: list[bytes], offset: int, kept: Mapping[bytes, Kept]) -> Tail:
        names = cache.tagged(block_hashes[(wanted := cache.tail(offset)).start : wanted.stop])
        pages = list(map(cache.pool.find, names))
        absent = (name for name, page in zip(names, pages, strict=True) if page is None)
        return Tail(pages, [kept.get(name) or Borrowed(name) for name in absent] if None in pages else [])

    def _load(self, sequence: "Sequence", absent: list[Kept | Borrowed], targets: list[int]) -> Load:
        names = [one.block_hash for one in absent if isinstance(one, Borrowed)]
        load = Load(absent, targets, sequence.offer.borrow(names) if sequence.offer and names else None)
        self.tiers.transfers.load(load)
        return load

    def _locate(self, name: bytes) -> Kept | OnDevice | None:
        if (kind := kind_of(name)) >= len(self.pools):
            return None
        page = self.pools[kind].find(name)
        return self.tiers.kept.get(name) if page is None else OnDevice(kind, page)

    def _release(self, held: list[list[int]]) -> None:
        for pool, pages in zip(self.pools, held, strict=True):
            pool.release(pages)

    def _acquire(self, cache: Cache, fresh: int, cached: Items[int] = ()) -> list[int] | None:
        if pages := cache.pool.acquire(fresh, cached):
            self.tiers.before_overwriting(cache.kind, pages[len(cached) :])
        return pages
