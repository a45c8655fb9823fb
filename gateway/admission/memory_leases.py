"""The leases of a single worker's store. It is the twin of `lua/leases.lua`: change both together."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from saltgate.billing.caching.prefixes import HASH_LENGTH, Prefix, hash_at
from saltgate.billing.caching.schemas import (
    REMEMBERED_MS,
    Coverage,
    Grant,
    LeasedTokens,
    LeaseSegment,
    LeaseSpan,
)
from saltgate.billing.caching.tree import RadixMatch, RadixNode, RadixTree, change_on, ranges_on
from saltgate.gateway.admission.operations import Pending


class _Block(NamedTuple):
    writers: int = 0
    ttl: int = 0
    expires_ms: int = 0


@dataclass
class _RunInfo:
    """What is known of one run of blocks. `needed_until_ms` and `pins` cover the runs after it too."""

    tenant_id: str
    epoch: int
    model: str
    messages: str = ""
    needed_until_ms: int = 0
    pins: int = 0
    counted: int = 0
    due_ms: int = 0
    snapshots: dict[int, _Block] = field(default_factory=dict)  # by offset
    snapshot_tokens: int = 0


@dataclass
class _Tenant:
    epoch: int = 0
    by_model: Counter[str] = field(default_factory=Counter)


class MemoryLeases:
    def __init__(self) -> None:
        self._tree = RadixTree(_Block())
        self._run_info: dict[RadixNode[_Block], _RunInfo] = {}
        self._tenants: dict[str, _Tenant] = defaultdict(_Tenant)
        self._due: list[tuple[int, str]] = []  # a heap, with an entry no later than each run's `due_ms`
        self._now_ms = 0

    def advance(self, now_ms: int) -> None:
        self._now_ms = now_ms
        while self._due and self._due[0][0] <= now_ms:
            due_ms, key = heapq.heappop(self._due)
            if (run := self._tree.nodes.get(key)) and self._run_info[run].due_ms == due_ms:
                self._run_info[run].due_ms = 0
                self._recount(run)

    def find(self, prefix: Prefix) -> Coverage:
        self.purge(prefix.tenant_id, prefix.epoch)
        path, own = (
            self._tree.walk(prefix.block_hashes, prefix.block_size),
            self._tenants[prefix.tenant_id].by_model,
        )
        forks = any(
            stop < run.stop and self._run_info[run].needed_until_ms > self._now_ms for run, stop in path[-1:]
        )
        return Coverage(
            [LeaseSegment(stop, *block) for _, stop, block in ranges_on(path)],
            forks,
            self._known_messages(prefix, path),
            LeasedTokens(own.total(), own[prefix.model]),
            self._snapshots_on(path) if prefix.snapshot_tokens else [],
        )

    def move(self, pending: Pending, sign: int) -> None:
        path = self._grow(pending.prefix)
        change_on(path, pending.start, path[-1].stop, partial(_moved, sign))
        for offset in pending.snapshots:
            self._change_snapshot(pending.prefix, path, offset, partial(_moved, sign))
        for run, _ in path:
            self._run_info[run].pins += sign
            self._recount(run)

    def grant(self, grant: Grant) -> None:
        path = self._grow(grant.prefix)
        for span in grant.spans:
            is_snapshot = span.start == span.stop
            change_on(path, 0 if is_snapshot else span.start, span.stop, partial(_leased, span))
            if is_snapshot:
                self._change_snapshot(grant.prefix, path, span.stop, partial(_leased, span))
        known = self._known_messages(grant.prefix, path)
        self._run_info[path[-1].node].messages += grant.prefix.messages[known * HASH_LENGTH :]
        for run, _ in path:
            info = self._run_info[run]
            info.needed_until_ms = max(info.needed_until_ms, *(span.expires_ms for span in grant.spans))
            self._recount(run)

    def purge(self, tenant_id: str, epoch: int) -> None:
        """Stop counting a tenant's leases from before `epoch`. Nothing reaches them, so they just expire."""
        if epoch > self._tenants[tenant_id].epoch:
            self._tenants[tenant_id] = _Tenant(epoch)

    def _grow(self, prefix: Prefix) -> list[RadixMatch[_Block]]:
        self.purge(prefix.tenant_id, prefix.epoch)
        path = self._tree.grow(prefix.block_hashes, prefix.block_size)
        self._run_info.setdefault(path[-1].node, _RunInfo(prefix.tenant_id, prefix.epoch, prefix.model))
        return path

    def _snapshots_on(self, path: list[RadixMatch[_Block]]) -> list[LeaseSegment]:
        return [
            LeaseSegment(offset, *one)
            for run, stop in path
            for offset, one in sorted(self._run_info[run].snapshots.items())
            if offset <= stop and _is_remembered(one, self._now_ms)
        ]

    def _change_snapshot(
        self, prefix: Prefix, path: list[RadixMatch[_Block]], offset: int, alter: Callable[[_Block], _Block]
    ) -> None:
        info = next(self._run_info[run] for run, stop in path if offset <= stop)
        before = info.snapshots.get(offset, _Block())
        info.snapshots[offset] = alter(before if _is_remembered(before, self._now_ms) else _Block())
        info.snapshot_tokens = max(info.snapshot_tokens, prefix.snapshot_tokens)

    def _known_messages(self, prefix: Prefix, path: list[RadixMatch[_Block]]) -> int:
        known, indices = "".join(self._run_info[run].messages for run, _ in path), range(prefix.message_count)
        return bisect_left(indices, True, key=lambda index: hash_at(prefix.messages, index) not in known)

    def _recount(self, run: RadixNode[_Block]) -> None:
        """Put the quotas right, and note when that next changes by itself."""
        info, now_ms = self._run_info[run], self._now_ms
        live = [
            (stop - start, one) for start, stop, one in run.ranges() if one.writers or one.expires_ms > now_ms
        ]
        if info.snapshots:
            known = {at: one for at, one in info.snapshots.items() if _is_remembered(one, now_ms)}
            live += [
                (info.snapshot_tokens, one)
                for one in known.values()
                if one.writers or one.expires_ms > now_ms
            ]
            info.snapshots = known
        counted, tenant = sum(size for size, _ in live), self._tenants[info.tenant_id]
        if info.epoch == tenant.epoch:
            tenant.by_model[info.model] += counted - info.counted
        info.counted = counted
        forget_ms = (now_ms if info.pins else info.needed_until_ms) + REMEMBERED_MS
        due_ms = min([forget_ms, *(one.expires_ms for _, one in live if one.expires_ms > now_ms)])
        if due_ms <= now_ms:
            del self._tree.nodes[run.key], self._run_info[run]
        elif not 0 < info.due_ms <= due_ms:
            info.due_ms = due_ms
            heapq.heappush(self._due, (due_ms, run.key))


def _is_remembered(snapshot: _Block, now_ms: int) -> bool:
    return snapshot.writers > 0 or snapshot.expires_ms + REMEMBERED_MS > now_ms


def _moved(sign: int, block: _Block) -> _Block:
    return block._replace(writers=block.writers + sign)


def _leased(span: LeaseSpan, block: _Block) -> _Block:
    is_later = (span.expires_ms, span.ttl) > (block.expires_ms, block.ttl)
    return _Block(block.writers, span.ttl, span.expires_ms) if is_later else block
