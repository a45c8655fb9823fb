import asyncio
from collections.abc import Sequence
from itertools import chain

from saltgate.billing.caching.schemas import Grant
from saltgate.billing.core.clock import Clock, milliseconds
from saltgate.billing.core.outage import Outage
from saltgate.billing.metering.spending import BudgetTotal
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.operations import (
    AdmissionStore,
    AdmissionStoreError,
    BatchResult,
    Hold,
    Verdict,
)

_LINGER_SECONDS = 0.02
_CLOSED = Verdict("closed")
_LOST = BatchResult(lost=True)


class AdmissionClient:
    """Sends a worker's operations to the store. All that is sent during one exchange shares the next.

    It knows the worker's holds, and the leases that it granted and the database may not have yet. After any
    failure it is lost until it joins again, which puts the store right. So no operation is ever retried.
    """

    def __init__(self, store: AdmissionStore, worker_id: str, clock: Clock) -> None:
        self.store = store
        self.worker_id = worker_id
        self.holds: dict[str, Hold] = {}
        self.open_totals: set[BudgetTotal] = set()  # the store has these, and joining gives it them again
        self.latest = _LOST
        self.has_joined = asyncio.Event()
        self._clock = clock
        self._outage = Outage("the admission store")
        self._grants: dict[str, list[Grant]] = {}  # by request
        self._applied = self._serial = 0
        self._queued: list[op.Operation] = []
        self._asked: list[tuple[op.Question, asyncio.Future[Verdict]]] = []
        self._next_exchange: asyncio.Task[bool] | None = None
        self._lingering: asyncio.TimerHandle | None = None
        self._queue_is_due = False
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
        match operation:
            case op.Amend(hold) if hold.id in self.holds:
                self.holds[hold.id] = hold
            case op.Release(hold_id):
                self.holds.pop(hold_id, None)
        self._queued.append(operation)
        if self._lingering is None:
            self._lingering = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._schedule_all)

    def send_now(self, operation: op.Operation) -> None:
        self.send(operation)
        self._schedule_all()

    def grant(self, request_id: str, grant: Grant) -> None:
        self._grants.setdefault(request_id, []).append(grant)
        self.send_now(grant)

    async def ask(self, operation: op.Question, pauses: Sequence[float]) -> Verdict:
        """Get the store's verdict. While it is closed, ask again after each of `pauses`."""
        for pause in pauses:
            if (verdict := await self._ask_once(operation)).decision != "closed":
                return verdict
            await asyncio.sleep(pause)
        return await self._ask_once(operation)

    async def flush(self) -> bool:
        """Send all that is queued, and say whether it was applied. With nothing to send it is a heartbeat."""
        posted = [request_id for request_id in self._grants if request_id not in self.holds]
        if self.latest.lost or not await asyncio.shield(self._schedule_all()):
            return False
        for request_id in posted:  # the store is whole, so whoever restores it later finds these
            self._grants.pop(request_id, None)
        return True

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
        """Ask in the next exchange. Questions follow what is queued, but to Redis an admission overtakes."""
        if self.latest.lost:
            return _CLOSED
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._asked.append((operation, verdict))
        self._queue_is_due |= not (isinstance(operation, op.Admit) and self.store.is_shared)
        self._schedule()
        return await verdict

    def _schedule_all(self) -> asyncio.Task[bool]:
        if self._lingering:
            self._lingering.cancel()
        self._lingering, self._queue_is_due = None, True
        return self._schedule()

    def _schedule(self) -> asyncio.Task[bool]:
        if self._next_exchange is None:
            self._next_exchange = asyncio.create_task(self._exchange())
        return self._next_exchange

    async def _exchange(self) -> bool:
        async with self._exchanging:
            self._next_exchange = None
            asked, self._asked = [one for one in self._asked if not one[1].cancelled()], []
            if not self.latest.lost:
                operations: list[op.Operation] = [question for question, _ in asked]
                if self._queue_is_due:
                    # Questions last, so that they find whatever has been released.
                    operations, self._queued, self._queue_is_due = self._queued + operations, [], False
                self.latest = await self._apply(operations) or _LOST
            verdicts = [_CLOSED] * len(asked) if self.latest.lost else self.latest.verdicts
            for (question, answer), verdict in zip(asked, verdicts, strict=True):
                self._deliver(question, verdict, answer)
            return not self.latest.lost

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
