import asyncio
from collections.abc import Sequence
from itertools import chain

from saltgate.billing.caching.schemas import Grant
from saltgate.billing.core.clock import Clock, milliseconds
from saltgate.billing.core.outage import Outage
from saltgate.billing.metering.spending import BudgetTotal
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.linger import Linger
from saltgate.gateway.admission.operations import (
    AdmissionStore,
    AdmissionStoreError,
    BatchResult,
    Hold,
    Verdict,
)

_CLOSED = Verdict("closed")
_LOST = BatchResult(lost=True)


class AdmissionClient:
    """Sends a worker's operations to one shard. All that is sent during one exchange shares the next.

    It knows the worker's holds, and the leases that it granted and the database may not have yet. After any
    failure it is lost until it joins again, which puts the store right. So no operation is ever retried.
    """

    def __init__(
        self, store: AdmissionStore, worker_id: str, clock: Clock, linger: Linger, shard: int | None
    ) -> None:
        self.store = store
        self.shard = shard  # if there are several
        self.worker_id = worker_id
        self.holds: dict[str, Hold] = {}
        self.open_totals: set[BudgetTotal] = set()  # the store has these, and joining gives it them again
        self.latest = _LOST
        self.has_joined = asyncio.Event()
        self._clock = clock
        self._outage = Outage(
            "the admission store" if shard is None else f"shard {shard} of the admission store"
        )
        self._grants: dict[str, list[Grant]] = {}  # by request
        self._applied = self._serial = 0
        self._queued: list[op.Operation] = []
        self._asked: list[tuple[op.Question, asyncio.Future[Verdict]]] = []
        self._flushes: list[asyncio.Future[bool]] = []
        self._next_exchange: asyncio.Task[None] | None = None
        self._linger = linger
        self._queue_is_due = self._is_beat_due = False
        # That answers an admission sooner. Among shards, whose batches are small, it would double them.
        self._admissions_overtake = store.is_shared and shard is None
        self._exchanging = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return not (self.latest.lost or self.latest.awaited)

    @property
    def is_behind(self) -> bool:
        """Whether operations are queued here, which may free what a request needs."""
        return bool(self._queued)

    def now_ms(self) -> int:
        return milliseconds(self._clock())

    def send(self, operation: op.Operation) -> None:
        """Queue an operation for a moment, so that others go with it. While lost, it waits for the join."""
        if isinstance(operation, op.Release):
            self.holds.pop(operation.hold_id, None)
        elif isinstance(operation, op.Amend) and operation.hold.id in self.holds:
            self.holds[operation.hold.id] = operation.hold
        if not self._queued:
            self._linger.add(self)
        self._queued.append(operation)

    def send_now(self, operation: op.Operation) -> None:
        self.send(operation)
        self.send_queued()

    def send_queued(self) -> None:
        self._linger.discard(self)
        self._queue_is_due = True
        self._schedule()

    def beat(self) -> None:
        """Let the store hear from this worker, and forget the grants that the database has by now."""
        self._is_beat_due = True
        self.send_queued()

    def grant(self, request_id: str, grant: Grant) -> None:
        """Queue a grant. Those who wait for a write are let in by the release that follows it."""
        self._grants.setdefault(request_id, []).append(grant)
        self.send(grant)

    async def ask(self, operation: op.Question, pauses: Sequence[float]) -> Verdict:
        """Get the store's verdict. While it is closed, ask again after each of `pauses`."""
        for pause in pauses:
            if (verdict := await self._ask_once(operation)).decision != "closed":
                return verdict
            await asyncio.sleep(pause)
        return await self._ask_once(operation)

    async def flush(self) -> bool:
        """Send all that is queued, and say whether it was applied."""
        if self.latest.lost:
            return False
        applied: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._flushes.append(applied)
        self.send_queued()
        return await applied

    async def is_reachable(self) -> bool:
        async with self._exchanging:
            return await self._apply([]) is not None

    async def join(self, roster: list[str], history: list[op.AddToRate], spent: op.RaiseTotals) -> None:
        """Give the store this worker's holds and grants. `spent` must have been read after the loss."""
        async with self._exchanging:
            operations: list[op.Operation] = [spent, *chain(*self._grants.values()), *self._queued]
            self._queued = []
            join = op.Join(list(self.holds.values()), roster, history)
            self.latest = await self._apply(operations, join) or _LOST
            if not self.latest.lost:
                self.has_joined.set()

    async def _ask_once(self, operation: op.Question) -> Verdict:
        """Ask in the next exchange. Questions follow what is queued, unless admissions overtake."""
        if self.latest.lost:
            return _CLOSED
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._asked.append((operation, verdict))
        self._queue_is_due |= not (self._admissions_overtake and isinstance(operation, op.Admit))
        self._schedule()
        return await verdict

    def _schedule(self) -> None:
        if self._next_exchange is None:
            self._next_exchange = asyncio.create_task(self._exchange())

    async def _exchange(self) -> None:
        async with self._exchanging:
            self._next_exchange = None
            asked, self._asked = [one for one in self._asked if not one[1].cancelled()], []
            flushes, self._flushes = self._flushes, []
            posted = self._grants.keys() - self.holds.keys() if self._is_beat_due else ()
            self._is_beat_due = False
            if not self.latest.lost:
                operations: list[op.Operation] = [question for question, _ in asked]
                if self._queue_is_due:
                    # Questions last, so that they find whatever has been released.
                    operations, self._queued, self._queue_is_due = self._queued + operations, [], False
                    self._linger.discard(self)
                self.latest = await self._apply(operations) or _LOST
            is_applied = not self.latest.lost
            verdicts = self.latest.verdicts if is_applied else [_CLOSED] * len(asked)
            for (question, answer), verdict in zip(asked, verdicts, strict=True):
                self._deliver(question, verdict, answer)
            for flush in flushes:
                if not flush.cancelled():
                    flush.set_result(is_applied)
            for request_id in posted if is_applied else ():  # whoever restores the store later finds these
                self._grants.pop(request_id, None)

    def _deliver(self, question: op.Question, verdict: Verdict, answer: asyncio.Future[Verdict]) -> None:
        hold = question.hold if verdict.decision == "granted" else None
        if not answer.cancelled():
            answer.set_result(verdict)
            if hold:
                self.holds[hold.id] = hold
        elif hold and not isinstance(question, op.Grow | op.Move):
            self.send(op.Release(hold.id))

    async def _apply(self, operations: list[op.Operation], join: op.Join | None = None) -> BatchResult | None:
        self._serial += 1
        try:
            outcome = await self.store.apply(
                op.OperationBatch(
                    self.worker_id, self._applied, self._serial, self.now_ms(), operations, join
                )
            )
        except AdmissionStoreError as error:
            self._outage.begin(error)
            return None
        self._outage.end()
        if not outcome.lost:
            self._applied = self._serial
        return outcome
