"""The admission store of a single worker. It is the twin of the script in `lua/`: change both together."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec.structs import astuple, replace

from saltgate.billing.caching.schemas import Coverage, Grant
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.memory_leases import MemoryLeases
from saltgate.gateway.admission.memory_loaded import LoadedTotals
from saltgate.gateway.admission.operations import (
    BatchResult,
    Digits,
    Hold,
    OperationBatch,
    Quota,
    Reading,
    Verdict,
    from_units,
    to_units,
)
from saltgate.gateway.admission.window import SlidingWindow

_AWAITED = -1


@dataclass
class _Worker:
    serial: int
    seen_ms: int


class MemoryStore:
    is_shared = False

    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._holds: dict[str, dict[str, Hold]] = defaultdict(dict)  # by worker
        self._spent: dict[str, int] = {}
        self._loaded = LoadedTotals()
        self._taken: Counter[str] = Counter()  # by the holds: money, slots and tokens
        self._windows: dict[str, SlidingWindow] = defaultdict(SlidingWindow)
        self._leases = MemoryLeases()
        self._has_history = self._has_leases = False
        self._now_ms = 0

    async def apply(self, batch: OperationBatch) -> BatchResult:
        self._now_ms = batch.now_ms
        if all(worker.seen_ms + op.DEAF_MS <= batch.now_ms for worker in self._workers.values()):
            self._workers = {name: _Worker(one.serial, batch.now_ms) for name, one in self._workers.items()}
        if not self._recognises(batch):
            return BatchResult(lost=True)
        self._workers[batch.worker_id] = _Worker(batch.serial, batch.now_ms)
        self._leases.advance(batch.now_ms)
        self._loaded.drop_idle(op.DROPPED_AT_ONCE + len(batch.operations), batch.now_ms)
        if batch.join:
            self._join(batch.worker_id, batch.join)
        answers = [self._perform(batch.worker_id, one) for one in batch.operations]
        return BatchResult(
            lost=False,
            verdicts=[verdict for verdict in answers if verdict],
            awaited=self._awaited(),
            overdue=[
                name for name, one in self._workers.items() if one.seen_ms + op.SILENCE_MS <= batch.now_ms
            ],
            lacks_leases=not self._has_leases,
        )

    async def close(self) -> None:
        pass

    def _recognises(self, batch: OperationBatch) -> bool:
        known = self._workers.get(batch.worker_id)
        if batch.after and (known is None or _AWAITED < known.serial < batch.after):
            everyone = (*self._workers, batch.worker_id)
            self._workers = {name: _Worker(_AWAITED, batch.now_ms) for name in everyone}
            self._has_leases = False
            return batch.join is not None
        if batch.join:
            return known is None or known.serial < batch.serial
        return known is not None and known.serial == batch.after

    def _join(self, worker_id: str, join: op.Join) -> None:
        for name in join.roster:
            self._workers.setdefault(name, _Worker(_AWAITED, self._now_ms))
        for count in () if self._has_history else join.history:
            self._windows[count.name].add(count.count, count.at_ms, self._now_ms)
        self._has_history = True
        self._has_leases &= len(self._workers) > 1  # with nobody there, a loss would have gone unnoticed
        self._loaded.distrust_all()
        before = self._release_all(worker_id)
        for hold in join.holds:
            self._put(self._holds[worker_id], hold)
            if hold.id not in before:
                self._count_request(hold)

    def _perform(self, own_id: str, operation: op.Operation) -> Verdict | None:
        holds = self._holds[own_id]
        match operation:
            case op.Admit() | op.Grow() | op.Move() | op.Find() | op.Restored() if self._awaited():
                return Verdict("closed")
            case op.Find():
                return self._find(holds, operation) if self._has_leases else Verdict("closed")
            case op.Restored():
                self._has_leases = True
                return Verdict("granted")
            case Grant():
                self._leases.grant(operation)
            case op.PurgeLeases(tenant_id, epoch):
                self._leases.purge(tenant_id, epoch)
            case op.Admit(hold, tokens_needed):
                return self._admit(holds, hold, tokens_needed)
            case op.Grow(hold):
                return self._grow(holds, hold)
            case op.Move():
                return self._swap(holds, operation)
            case op.AmendTokens(hold) if hold.id in holds:
                self._amend_tokens(holds, hold.id, hold.tokens)
            case op.Amend(hold) if hold.id in holds:
                self._put(holds, hold)
            case op.Release(hold_id):
                self._drop(holds, hold_id)
            case op.AddToRate(name, count, at_ms, limit):
                self._windows[name].add(count, at_ms, self._now_ms, limit)
            case op.RaiseTotals(spent, on_demand):
                for name, one in spent.items():
                    self._spent[name] = max(to_units(one), self._spent.get(name, 0))
                for name, one in on_demand.items():
                    self._loaded.raise_to(name, to_units(one))
            case op.WatchTotal(name, generation):
                self._loaded.watch(name, generation, own_id, self._now_ms)
            case op.LoadTotal(name, one):
                self._loaded.load(name, to_units(one), own_id)
            case op.ForgetTotals(names):
                for name in names:
                    self._spent.pop(name, None)
            case op.KeepAlive(worker_id) if worker_id in self._workers:
                self._workers[worker_id].seen_ms = self._now_ms
            case op.Retire(worker_id):
                self._release_all(worker_id)
                self._loaded.distrust_all()
                self._workers.pop(worker_id, None)
                self._has_leases &= worker_id == own_id  # it may have posted some that it never granted
        return None

    def _admit(self, holds: dict[str, Hold], hold: Hold, tokens_needed: int) -> Verdict:
        if not self._has_totals(hold):
            return Verdict("unloaded")
        affordable, committed = self._afford(hold)
        running = [self._taken[slot.name] for slot in hold.slots]
        requests = [self._read(rate, 1) for rate in hold.request_rates]
        tokens = [self._read(rate, tokens_needed) for rate in hold.token_rates]
        fits = (
            affordable
            and all(count < slot.limit for count, slot in zip(running, hold.slots, strict=True))
            and not any(reading.wait_ms for reading in (*requests, *tokens))
        )
        if fits:
            self._put(holds, hold)
            self._count_request(hold)
        return Verdict("granted" if fits else "refused", committed, running, requests, tokens)

    def _grow(self, holds: dict[str, Hold], hold: Hold) -> Verdict:
        if not self._has_totals(hold):
            return Verdict("unloaded")
        before = self._drop(holds, hold.id)
        affordable, committed = self._afford(hold)
        if before:
            self._put(holds, hold if affordable else before)
        return Verdict("granted" if before and affordable else "refused", committed)

    def _swap(self, holds: dict[str, Hold], move: op.Move) -> Verdict:
        if (before := self._drop(holds, move.hold.id)) is None:
            return Verdict("closed")
        verdict = self._admit(holds, move.added, move.tokens_needed)
        self._put(holds, move.hold if verdict.decision == "granted" else before)
        return verdict

    def _find(self, holds: dict[str, Hold], find: op.Find) -> Verdict:
        coverage = self._leases.find(find.prefix)
        if find.hold and find.hold.pending:
            counts = zip(astuple(coverage.leased), astuple(find.most_before), strict=True)
            if any(count > most for count, most in counts) or _is_being_written(find.hold.pending, coverage):
                return Verdict("refused", coverage=coverage)
            self._put(holds, find.hold)
        return Verdict("granted", coverage=coverage)

    def _has_totals(self, hold: Hold) -> bool:
        return all(
            cap.generation is None or self._loaded.use(cap.name, cap.generation, self._now_ms)
            for cap in hold.caps
        )

    def _spent_under(self, cap: op.Cap) -> int:
        return self._spent.get(cap.name, 0) if cap.generation is None else self._loaded.spent(cap.name)

    def _afford(self, hold: Hold) -> tuple[bool, list[Digits]]:
        committed = [self._spent_under(cap) + self._taken[cap.name] for cap in hold.caps]
        limits = (to_units(cap.limit) for cap in hold.caps)
        amount = to_units(hold.amount)
        fits = all(one + amount <= limit for one, limit in zip(committed, limits, strict=True))
        return fits, [from_units(one) for one in committed]

    def _read(self, rate: Quota, needed: int) -> Reading:
        return self._windows[rate.name].read(rate.limit, self._taken[rate.name], needed, self._now_ms)

    def _count_request(self, hold: Hold) -> None:
        for rate in hold.request_rates:
            self._windows[rate.name].add(1, hold.admitted_ms, self._now_ms)

    def _put(self, holds: dict[str, Hold], hold: Hold) -> None:
        self._drop(holds, hold.id)
        holds[hold.id] = hold
        self._move(hold, +1)

    def _amend_tokens(self, holds: dict[str, Hold], hold_id: str, tokens: int) -> None:
        before = holds[hold_id]
        holds[hold_id] = replace(before, tokens=tokens)
        self._take(before.token_rates, tokens - before.tokens)

    def _drop(self, holds: dict[str, Hold], hold_id: str) -> Hold | None:
        if hold := holds.pop(hold_id, None):
            self._move(hold, -1)
        return hold

    def _release_all(self, worker_id: str) -> dict[str, Hold]:
        holds = self._holds.pop(worker_id, {})
        for hold in holds.values():
            self._move(hold, -1)
        return holds

    def _move(self, hold: Hold, sign: int) -> None:
        self._take(hold.caps, sign * to_units(hold.amount))
        self._take(hold.slots, sign)
        self._take(hold.token_rates, sign * hold.tokens)
        if hold.pending:
            self._leases.move(hold.pending, sign)

    def _take(self, counters: list[op.Cap] | list[Quota], size: int) -> None:
        for counter in counters:
            if taken := self._taken.pop(counter.name, 0) + size:
                self._taken[counter.name] = taken

    def _awaited(self) -> list[str]:
        return [name for name, worker in self._workers.items() if worker.serial == _AWAITED]


def _is_being_written(pending: op.Pending, coverage: Coverage) -> bool:
    if pending.snapshots:
        return any(one.writers and one.stop in pending.snapshots for one in coverage.snapshots)
    starts = (0, *(segment.stop for segment in coverage.segments))
    return any(
        segment.writers and start < pending.prefix.tokens and segment.stop > pending.start
        for start, segment in zip(starts, coverage.segments, strict=False)
    )
