"""The leases of a single worker's store. It is the twin of `leases.lua`: change both together."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from billing.caching.prefixes import WIDTH, Prefix, fingerprint_at
from billing.caching.schemas import REMEMBERED_MS, Coverage, Grant, Leased, Span, Stretch
from billing.caching.tree import PrefixTree, Run, Step, change_on, ranges_on
from gateway.admission.operations import Pending


class _Block(NamedTuple):
    writers: int = 0
    ttl: int = 0
    expires_ms: int = 0


@dataclass
class _Account:
    """Of one run. `needed_until_ms` and `pins` are for the runs that go on from it too."""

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
        self._tree = PrefixTree(_Block())
        self._accounts: dict[Run[_Block], _Account] = {}
        self._tenants: dict[str, _Tenant] = defaultdict(_Tenant)
        self._pools: Counter[str] = Counter()
        self._due: list[tuple[int, str]] = []  # a heap, with an entry no later than each run's `due_ms`
        self._now_ms = 0

    def advance(self, now_ms: int) -> None:
        self._now_ms = now_ms
        while self._due and self._due[0][0] <= now_ms:
            due_ms, key = heapq.heappop(self._due)
            if (run := self._tree.runs.get(key)) and self._accounts[run].due_ms == due_ms:
                self._accounts[run].due_ms = 0
                self._recount(run)

    def find(self, prefix: Prefix) -> Coverage:
        self.purge(prefix.tenant_id, prefix.epoch)
        path, own = self._tree.walk(prefix.trail, prefix.block_size), self._tenants[prefix.tenant_id].by_model
        forks = any(
            stop < run.stop and self._accounts[run].needed_until_ms > self._now_ms for run, stop in path[-1:]
        )
        return Coverage(
            [Stretch(stop, *block) for _, stop, block in ranges_on(path)],
            forks,
            self._known_messages(prefix, path),
            Leased(own.total(), own[prefix.model], self._pools[prefix.model]),
            self._snapshots_on(path) if prefix.snapshot_tokens else [],
        )

    def move(self, pending: Pending, sign: int) -> None:
        path = self._grow(pending.prefix)
        change_on(path, pending.start, path[-1].stop, partial(_moved, sign))
        for offset in pending.snapshots:
            self._change_snapshot(pending.prefix, path, offset, partial(_moved, sign))
        for run, _ in path:
            self._accounts[run].pins += sign
            self._recount(run)

    def grant(self, grant: Grant) -> None:
        path = self._grow(grant.prefix)
        for span in grant.spans:
            is_snapshot = span.start == span.stop
            change_on(path, 0 if is_snapshot else span.start, span.stop, partial(_leased, span))
            if is_snapshot:
                self._change_snapshot(grant.prefix, path, span.stop, partial(_leased, span))
        known = self._known_messages(grant.prefix, path)
        self._accounts[path[-1].run].messages += grant.prefix.messages[known * WIDTH :]
        for run, _ in path:
            account = self._accounts[run]
            account.needed_until_ms = max(account.needed_until_ms, *(span.expires_ms for span in grant.spans))
            self._recount(run)

    def purge(self, tenant_id: str, epoch: int) -> None:
        """Nothing can reach the old runs, so they are left to expire."""
        if epoch > self._tenants[tenant_id].epoch:
            self._pools.subtract(self._tenants[tenant_id].by_model)
            self._tenants[tenant_id] = _Tenant(epoch)

    def _grow(self, prefix: Prefix) -> list[Step[_Block]]:
        self.purge(prefix.tenant_id, prefix.epoch)
        path = self._tree.grow(prefix.trail, prefix.block_size)
        self._accounts.setdefault(path[-1].run, _Account(prefix.tenant_id, prefix.epoch, prefix.model))
        return path

    def _snapshots_on(self, path: list[Step[_Block]]) -> list[Stretch]:
        return [
            Stretch(offset, *one)
            for run, stop in path
            for offset, one in sorted(self._accounts[run].snapshots.items())
            if offset <= stop and _is_remembered(one, self._now_ms)
        ]

    def _change_snapshot(
        self, prefix: Prefix, path: list[Step[_Block]], offset: int, alter: Callable[[_Block], _Block]
    ) -> None:
        account = next(self._accounts[run] for run, stop in path if offset <= stop)
        before = account.snapshots.get(offset, _Block())
        account.snapshots[offset] = alter(before if _is_remembered(before, self._now_ms) else _Block())
        account.snapshot_tokens = max(account.snapshot_tokens, prefix.snapshot_tokens)

    def _known_messages(self, prefix: Prefix, path: list[Step[_Block]]) -> int:
        known, indices = "".join(self._accounts[run].messages for run, _ in path), range(prefix.message_count)
        return bisect_left(
            indices, True, key=lambda index: fingerprint_at(prefix.messages, index) not in known
        )

    def _recount(self, run: Run[_Block]) -> None:
        """Put the quotas right, and note when that next changes by itself."""
        account, now_ms = self._accounts[run], self._now_ms
        live = [
            (stop - start, one) for start, stop, one in run.ranges() if one.writers or one.expires_ms > now_ms
        ]
        if account.snapshots:
            known = {at: one for at, one in account.snapshots.items() if _is_remembered(one, now_ms)}
            live += [
                (account.snapshot_tokens, one)
                for one in known.values()
                if one.writers or one.expires_ms > now_ms
            ]
            account.snapshots = known
        counted, tenant = sum(size for size, _ in live), self._tenants[account.tenant_id]
        if account.epoch == tenant.epoch:
            tenant.by_model[account.model] += counted - account.counted
            self._pools[account.model] += counted - account.counted
        account.counted = counted
        forget_ms = (now_ms if account.pins else account.needed_until_ms) + REMEMBERED_MS
        due_ms = min([forget_ms, *(one.expires_ms for _, one in live if one.expires_ms > now_ms)])
        if due_ms <= now_ms:
            del self._tree.runs[run.key], self._accounts[run]
        elif not 0 < account.due_ms <= due_ms:
            account.due_ms = due_ms
            heapq.heappush(self._due, (due_ms, run.key))


def _is_remembered(snapshot: _Block, now_ms: int) -> bool:
    return snapshot.writers > 0 or snapshot.expires_ms + REMEMBERED_MS > now_ms


def _moved(sign: int, block: _Block) -> _Block:
    return block._replace(writers=block.writers + sign)


def _leased(span: Span, block: _Block) -> _Block:
    is_later = (span.expires_ms, span.ttl) > (block.expires_ms, block.ttl)
    return _Block(block.writers, span.ttl, span.expires_ms) if is_later else block
