"""Replays a tenant's prompts, to find the writes that nobody read and what other TTLs would have cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from saltgate.billing.caching.classes import reusable_tokens
from saltgate.billing.caching.schemas import CacheUse, LeaseSpan
from saltgate.billing.caching.tree import RadixMatch, RadixNode, RadixTree, change_on, ranges_on
from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage


@dataclass
class Replayed:
    """One key's results. `by_ttl` is by seconds. `waiting_tokens` are unread, but have not expired."""

    prompts: int = 0
    paid: Amount = field(default_factory=Amount)
    without_cache: Amount = field(default_factory=Amount)
    by_ttl: dict[int, Amount] = field(default_factory=lambda: defaultdict(Amount))
    unread_tokens: int = 0
    unread_premium: Amount = field(default_factory=Amount)
    waiting_tokens: int = 0


class _Write(NamedTuple):
    key_id: str
    premium: Amount  # for a million tokens
    at_ms: int
    expires_ms: int


class _History(NamedTuple):
    used_ms: int | None = None
    unread: _Write | None = None


def replay(
    uses: Iterable[CacheUse], prices: Mapping[str, Price], end_ms: int, purged_ms: int
) -> dict[str, Replayed]:
    """Replay `uses`, which are oldest first, and return the results by key id."""
    replayer = _Replayer(prices)
    for use in uses:
        replayer.take(use)
    return replayer.finish(end_ms, purged_ms)


class _Replayer:
    def __init__(self, prices: Mapping[str, Price]) -> None:
        self._prices = prices
        self._on_sale = {price.id: price.per_million.ttls() for price in prices.values()}
        self._ttls = {ttl for own in self._on_sale.values() for ttl in own}
        self._tree = RadixTree(_History())
        self._snapshots = _SnapshotReplay()
        # By the snapshot's offset, with the tokens that were written for it.
        self._unread_snapshots: dict[RadixNode[_History], dict[int, tuple[_Write, int]]] = defaultdict(dict)
        self._by_key: dict[str, Replayed] = defaultdict(Replayed)

    def take(self, use: CacheUse) -> None:
        path = self._tree.grow(use.block_hashes, use.block_size)
        if use.snapshots is not None:
            self._take_with_snapshots(use, use.snapshots, path)
            return
        self._compare_ttls(use, path)
        for span in use.reads:
            change_on(path, span.start, span.stop, lambda history: history._replace(unread=None))
        for span in use.writes:
            self._note_write(use, span, path)

    def finish(self, end_ms: int, purged_ms: int) -> dict[str, Replayed]:
        for node in self._tree.nodes.values():
            of_blocks = [(write, stop - start) for start, stop, (_, write) in node.ranges() if write]
            for write, tokens in (*of_blocks, *self._unread_snapshots.get(node, {}).values()):
                if write.expires_ms > end_ms and not write.at_ms < purged_ms <= end_ms:
                    self._by_key[write.key_id].waiting_tokens += tokens
                else:
                    self._waste(write, tokens)
        return self._by_key

    def _take_with_snapshots(
        self, use: CacheUse, offsets: list[int], path: list[RadixMatch[_History]]
    ) -> None:
        """Replay a prompt on a snapshot model, where a write is read only by reaching its snapshot."""
        reads = {ttl: self._snapshots.read(use, path, ttl) for ttl in self._ttls}
        self._add_costs(use, max(offsets, default=0), reads)
        for node, last in path:
            unread = self._unread_snapshots[node]
            for offset in [one for one in unread if one <= last]:
                if any(span.start < offset <= span.stop for span in use.reads):
                    del unread[offset]
                elif any(span.start < offset <= span.stop for span in use.writes):
                    self._waste(*unread.pop(offset))
            for span in use.writes:
                cuts = [span.start, *(at for at in offsets if span.start < at <= span.stop)]
                for start, stop in pairwise(cuts):
                    if node.start < stop <= last:
                        unread[stop] = self._write(use, span), stop - start

    def _compare_ttls(self, use: CacheUse, path: list[RadixMatch[_History]]) -> None:
        """Price the prompt under each TTL, with its last breakpoint where it was, or else at its end."""
        price = self._prices[use.price_id]
        marked = use.marked or (path[-1].stop if path[-1].stop >= price.min_cache_tokens else 0)
        gaps = [
            (use.at_ms - history.used_ms, min(stop, marked) - start)
            for start, stop, history in ranges_on(path)
            if start < marked and history.used_ms is not None
        ]
        change_on(path, 0, marked, lambda history: history._replace(used_ms=use.at_ms))
        reads = {ttl: sum(tokens for gap_ms, tokens in gaps if gap_ms < ttl * 1000) for ttl in self._ttls}
        self._add_costs(use, marked, reads)

    def _add_costs(self, use: CacheUse, marked: int, reads: dict[int, int]) -> None:
        price, own = self._prices[use.price_id], self._by_key[use.key_id]
        rates, length = price.rates(use.tier), use.tokens.prompt
        own.prompts += 1
        own.paid += rates.cost(Usage.of(use.tokens))
        own.without_cache += (uncached := rates.charge("uncached", length))
        for ttl, read in reads.items():
            name, written = self._on_sale[price.id].get(ttl), max(0, marked - read)
            tokens = name and Tokens(length - read - written, read, {name: written})
            own.by_ttl[ttl] += rates.cost(Usage.of(tokens)) if tokens else uncached

    def _note_write(self, use: CacheUse, span: LeaseSpan, path: list[RadixMatch[_History]]) -> None:
        for start, stop, (_, earlier) in ranges_on(path):
            if earlier and (overwritten := min(stop, span.stop) - max(start, span.start)) > 0:
                self._waste(earlier, overwritten)
        write = self._write(use, span)
        change_on(path, span.start, span.stop, lambda history: history._replace(unread=write))

    def _write(self, use: CacheUse, span: LeaseSpan) -> _Write:
        rates = self._prices[use.price_id].rates(use.tier)
        premium = rates.rate("cache_write", self._on_sale[use.price_id][span.ttl]) - rates.rate("uncached")
        return _Write(use.key_id, premium, use.at_ms, span.expires_ms)

    def _waste(self, write: _Write, tokens: int) -> None:
        self._by_key[write.key_id].unread_tokens += tokens
        self._by_key[write.key_id].unread_premium += write.premium.per_million(tokens)


class _SnapshotReplay:
    """What each TTL would have let prompts read on models that resume only from snapshots."""

    def __init__(self) -> None:
        # By node and TTL, then by offset.
        self._used_ms: dict[tuple[RadixNode[_History], int], dict[int, int]] = {}

    def read(self, use: CacheUse, path: list[RadixMatch[_History]], ttl: int) -> int:
        """Return how far the prompt reads if all its breakpoints have this TTL, and note its leases."""
        offsets, reusable = use.snapshots or [], reusable_tokens(use.tokens.prompt, use.block_size)
        read = 0
        for node, stop in path:
            known = self._used_ms.get((node, ttl), {})
            live = {at: ms for at, ms in known.items() if use.at_ms - ms < ttl * 1000}
            self._used_ms[node, ttl] = live
            read = max((at for at in live if at <= min(stop, reusable)), default=read)
        for node, stop in path:
            live = self._used_ms[node, ttl]
            for offset in (read, *offsets):
                if node.start < offset <= stop and (offset in live or offset > read):
                    live[offset] = use.at_ms
        return read
