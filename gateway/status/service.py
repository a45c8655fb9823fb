"""Gathers the state of all workers when somebody asks, so that requests write nothing for it."""

import heapq
from collections.abc import Callable

import msgspec
from msgspec import Struct

from saltgate.billing.activity.status import Health, RunningPage, RunningRequest, WorkerHealth
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering.repository import get_record
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.gateway.inference.pipeline import ActiveRequest, Pipeline
from saltgate.gateway.status.broadcast import Broadcast
from saltgate.gateway.status.loads import SeenLoad, combined, loads_of


class _Question(Struct, frozen=True, kw_only=True):
    """Asks for the `most` newest requests with these properties, or with no `most`, for the health."""

    most: int = 0
    tenant_id: str | None = None
    request_id: str | None = None
    before_id: str | None = None

    def covers(self, request: ActiveRequest) -> bool:
        return (
            self.tenant_id in (None, request.permit.terms.caller.tenant.id)
            and self.request_id in (None, request.reply.id)
            and (self.before_id is None or request.reply.id < self.before_id)
        )


class _Report(Struct, frozen=True):
    worker: WorkerHealth
    loads: list[SeenLoad] = []
    requests: list[RunningRequest] = []


class Status:
    """`own_health` describes this worker."""

    def __init__(
        self,
        pipeline: Pipeline,
        database: Database,
        own_health: Callable[[], WorkerHealth],
        open_broadcast: Callable[[Callable[[bytes], bytes]], Broadcast],
    ) -> None:
        self.broadcast = open_broadcast(self._answer)
        self._pipeline = pipeline
        self._database = database
        self._own_health = own_health

    def sample(self) -> None:
        """Note the members' totals, from which their rates follow. It is called about twice a second."""
        for model in self._pipeline.models.served.values():
            for member in model.members:
                member.throughput.sample(member.output_tokens)

    async def health(self) -> Health:
        reports, is_complete = await self._ask(_Question())
        workers = sorted((one.worker for one in reports), key=lambda one: (one.host, one.id))
        return Health(workers, combined(load for one in reports for load in one.loads), is_complete)

    async def running(self, page: PageRequest, tenant_id: str | None) -> RunningPage:
        question = _Question(most=page.limit + 1, tenant_id=tenant_id, before_id=page.cursor or None)
        reports, is_complete = await self._ask(question)
        found = sorted((one for report in reports for one in report.requests), key=lambda one: one.id)[::-1]
        cursor = found[page.limit - 1].id if len(found) > page.limit else None
        return RunningPage(found[: page.limit], cursor, is_complete)

    async def find(self, request_id: str, tenant_id: str | None) -> UsageRecord | RunningRequest:
        """A request, whether it has ended or not. Another tenant's is not found, as if there were none."""
        try:
            return await self._record(request_id, tenant_id)
        except NotFoundError:
            if not is_id(request_id):
                raise
        reports, is_complete = await self._ask(_Question(most=1, tenant_id=tenant_id, request_id=request_id))
        if running := [one for report in reports for one in report.requests]:
            return running[0]
        try:
            return await self._record(request_id, tenant_id)  # it may have ended meanwhile
        except NotFoundError as error:
            if is_complete:
                raise
            raise NotFoundError(f"{error} It may be running on a worker that could not be asked.") from None

    async def _record(self, request_id: str, tenant_id: str | None) -> UsageRecord:
        async with self._database.read() as tx:
            return await get_record(tx, request_id, tenant_id=tenant_id)

    async def _ask(self, question: _Question) -> tuple[list[_Report], bool]:
        bodies, is_complete = await self.broadcast.ask(msgspec.msgpack.encode(question))
        return [msgspec.msgpack.decode(one, type=_Report) for one in bodies], is_complete

    def _answer(self, body: bytes) -> bytes:
        question, worker = msgspec.msgpack.decode(body, type=_Question), self._own_health()
        if question.most:
            wanted = filter(question.covers, self._pipeline.active)
            newest = heapq.nlargest(question.most, wanted, key=lambda one: one.reply.id)
            report = _Report(worker, requests=[_described(one, worker) for one in newest])
        else:
            models = self._pipeline.models.served.values()
            report = _Report(worker, [load for model in models for load in loads_of(model, worker.host)])
        return msgspec.msgpack.encode(report)


def _described(request: ActiveRequest, worker: WorkerHealth) -> RunningRequest:
    terms = request.permit.terms
    return RunningRequest(
        id=terms.request_id,
        tenant_id=terms.caller.tenant.id,
        key_id=terms.caller.key.id,
        model=terms.price.model,
        route=terms.route,
        phase=request.observation.running_phase,
        tier=terms.tier,
        created_at=terms.admitted_at,
        elapsed_ms=request.observation.elapsed_ms,
        member=request.permit.target.member.name,
        host=worker.host,
        worker_id=worker.id,
    )
