"""A worker's batches: it takes those that nobody has, and keeps them for as long as it lives."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from saltgate.billing.content.batches import service
from saltgate.billing.core.errors import NotFoundError, StoreError
from saltgate.gateway.batches.job import BatchJob
from saltgate.gateway.jobs import running, stop_all
from saltgate.gateway.services import Services

MOST_TENANTS = 16  # whose batches one worker runs at once
TURN_SECONDS = 60  # while more tenants than that have one

_LOOK_SECONDS = 0.5
_STOP_SECONDS = 3

_log = structlog.get_logger()


class BatchRunner:
    """Runs each tenant's batches one after another, so that none waits for all of another tenant's."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._jobs: dict[asyncio.Task[None], BatchJob] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with running([self._poll]):
                yield
        finally:
            await self._release_all()

    async def _poll(self) -> None:
        while True:
            if self._services.is_draining:
                await self._release_all()
            elif self._services.checks_limits:  # or it would keep batches from a server that can run them
                with suppress(StoreError):  # the catalog reports an outage
                    await self._renew_claims()
                    await self._claim_more()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _renew_claims(self) -> None:
        for job in list(self._jobs.values()):
            async with self._services.database.write() as tx:
                latest = await service.claim_batch(tx, job.batch.id, self._services.worker_id)
            if latest:
                job.follow(latest)
            else:
                job.release()

    async def _claim_more(self) -> None:
        async with self._services.database.poll() as tx:
            untaken = await service.unclaimed_batches(tx)
        for batch_id, tenant_id, status in untaken:
            own = [job.batch for job in self._jobs.values()]
            # Reading or cancelling a batch needs no model, so it does not wait for the one that runs.
            runs = status == "in_progress"
            alike = [one.tenant_id for one in own if (one.status == "in_progress") == runs]
            if tenant_id in alike or any(one.id == batch_id for one in own):
                continue
            if len(alike) >= MOST_TENANTS:
                self._end_long_turns()
                continue
            async with self._services.database.write() as tx:
                batch = await service.claim_batch(tx, batch_id, self._services.worker_id)
            if batch:
                job = BatchJob(self._services, batch)
                self._jobs[task := asyncio.create_task(self._run(job))] = job
                task.add_done_callback(self._jobs.pop)

    def _end_long_turns(self) -> None:
        for job in self._jobs.values():
            if job.batch.status == "in_progress" and time.monotonic() - job.began > TURN_SECONDS:
                job.pause()

    async def _run(self, job: BatchJob) -> None:
        try:
            await job.run()
            async with self._services.database.write() as tx:
                await service.claim_batch(tx, job.batch.id, self._services.worker_id, keep=False)
        except* StoreError:
            pass  # it is taken again when our hold on it has run out
        except* NotFoundError:
            pass  # its tenant was erased
        except* Exception as error:  # noqa: BLE001  (a fault of ours must not stop the other batches)
            _log.error("a batch failed", id=job.batch.id, exc_info=error)

    async def _release_all(self) -> None:
        for job in self._jobs.values():
            job.release()
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=_STOP_SECONDS)
            await stop_all(list(self._jobs))
