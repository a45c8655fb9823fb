"""The admission store of a single worker. It is the twin of `admission.lua`: change both together."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gateway.admission import operations as op
from gateway.admission.operations import Batch, Digits, Hold, Outcome, Quota, Reading, Verdict
from gateway.admission.window import Window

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
        self._taken: Counter[str] = Counter()  # by the holds: money, slots and tokens
        self._windows: dict[str, Window] = defaultdict(Window)
        self._has_history = False
        self._now_ms = 0

    async def apply(self, batch: Batch) -> Outcome:
        self._now_ms = batch.now_ms
        if all(worker.seen_ms + op.DEAF_MS <= batch.now_ms for worker in self._workers.values()):
            self._workers = {name: _Worker(one.serial, batch.now_ms) for name, one in self._workers.items()}
        if not self._recognises(batch):
            return Outcome(lost=True)
        self._workers[batch.worker_id] = _Worker(batch.serial, batch.now_ms)
        if batch.join:
            self._join(batch.worker_id, batch.join)
        answers = [self._perform(self._holds[batch.worker_id], one) for one in batch.operations]
        return Outcome(
            lost=False,
            verdicts=[verdict for verdict in answers if verdict],
            awaited=self._awaited(),
            overdue=[
                name for name, one in self._workers.items() if one.seen_ms + op.SILENCE_MS <= batch.now_ms
            ],
        )

    async def close(self) -> None:
        pass

    def _recognises(self, batch: Batch) -> bool:
        known = self._workers.get(batch.worker_id)
        if batch.after and (known is None or _AWAITED < known.serial < batch.after):
            everyone = (*self._workers, batch.worker_id)
            self._workers = {name: _Worker(_AWAITED, batch.now_ms) for name in everyone}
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
        before = self._release_all(worker_id)
        for hold in join.holds:
            self._put(self._holds[worker_id], hold)
            if hold.id not in before:
                self._count_request(hold)

    def _perform(self, holds: dict[str, Hold], operation: op.Operation) -> Verdict | None:
        match operation:
            case op.Admit() | op.Grow() if self._awaited():
                return Verdict("closed")
            case op.Admit(hold, tokens_needed):
                return self._admit(holds, hold, tokens_needed)
            case op.Grow(hold):
                return self._grow(holds, hold)
            case op.Amend(hold) if hold.id in holds:
                self._put(holds, hold)
            case op.Release(hold_id):
                self._drop(holds, hold_id)
            case op.Count(name, count, at_ms):
                self._windows[name].add(count, at_ms, self._now_ms)
            case op.Raise(spent):
                self._spent |= {name: max(int(one), self._spent.get(name, 0)) for name, one in spent.items()}
            case op.Vouch(worker_id) if worker_id in self._workers:
                self._workers[worker_id].seen_ms = self._now_ms
            case op.Retire(worker_id):
                self._release_all(worker_id)
                self._workers.pop(worker_id, None)
        return None

    def _admit(self, holds: dict[str, Hold], hold: Hold, tokens_needed: int) -> Verdict:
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
        before = self._drop(holds, hold.id)
        affordable, committed = self._afford(hold)
        if before:
            self._put(holds, hold if affordable else before)
        return Verdict("granted" if before and affordable else "refused", committed)

    def _afford(self, hold: Hold) -> tuple[bool, list[Digits]]:
        committed = [self._spent.get(cap.name, 0) + self._taken[cap.name] for cap in hold.caps]
        limits = (int(cap.limit) for cap in hold.caps)
        fits = all(one + int(hold.amount) <= limit for one, limit in zip(committed, limits, strict=True))
        return fits, [Digits(str(one).zfill(len(hold.amount))) for one in committed]

    def _read(self, rate: Quota, needed: int) -> Reading:
        return self._windows[rate.name].read(rate.limit, self._taken[rate.name], needed, self._now_ms)

    def _count_request(self, hold: Hold) -> None:
        for rate in hold.request_rates:
            self._windows[rate.name].add(1, hold.admitted_ms, self._now_ms)

    def _put(self, holds: dict[str, Hold], hold: Hold) -> None:
        self._drop(holds, hold.id)
        holds[hold.id] = hold
        self._move(hold, +1)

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
        for counters, size in (
            (hold.caps, int(hold.amount)),
            (hold.slots, 1),
            (hold.token_rates, hold.tokens),
        ):
            for counter in counters:
                self._taken[counter.name] += sign * size
                if not self._taken[counter.name]:
                    del self._taken[counter.name]

    def _awaited(self) -> list[str]:
        return [name for name, worker in self._workers.items() if worker.serial == _AWAITED]
