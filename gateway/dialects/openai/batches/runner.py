"""A worker's batches: it takes those that nobody has, and keeps them for as long as it lives."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from billing.batches import service
from billing.errors import NotFoundError, StoreError
from gateway.dialects.openai.batches.job import BatchJob
from gateway.jobs import start_all, stop_all
from gateway.services import Services

MOST_TENANTS = 16  # whose batches one worker runs at once

_LOOK_SECONDS = 0.5
_STOP_SECONDS = 3

_log = structlog.get_logger()


class BatchRunner:
    """A tenant's batches run one after another, so that no tenant's wait for all of another's."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._jobs: dict[asyncio.Task[None], BatchJob] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        looking = start_all([self._keep_looking])
        try:
            yield
        finally:
            await stop_all(looking)
            await self._let_go()

    async def _keep_looking(self) -> None:
        while True:
            if self._services.is_draining:
                await self._let_go()
            else:
                with suppress(StoreError):  # the catalog reports an outage
                    await self._keep_own()
                    await self._take_more()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _keep_own(self) -> None:
        for job in list(self._jobs.values()):
            async with self._services.database.write() as tx:
                latest = await service.take_batch(tx, job.batch.id, self._services.worker_id)
            if latest:
                job.follow(latest)
            else:
                job.let_go()

    async def _take_more(self) -> None:
        async with self._services.database.read() as tx:
            untaken = await service.untaken_batches(tx)
        for batch_id, tenant_id, status in untaken:
            own = [job.batch for job in self._jobs.values()]
            # Reading or cancelling a batch needs no model, so it does not wait for the one that runs.
            alike = [
                one.tenant_id for one in own if (one.status == "in_progress") == (status == "in_progress")
            ]
            if tenant_id in alike or len(alike) >= MOST_TENANTS or any(one.id == batch_id for one in own):
                continue
            async with self._services.database.write() as tx:
                batch = await service.take_batch(tx, batch_id, self._services.worker_id)
            if batch:
                job = BatchJob(self._services, batch)
                self._jobs[task := asyncio.create_task(self._run(job))] = job
                task.add_done_callback(self._jobs.pop)

    async def _run(self, job: BatchJob) -> None:
        try:
            await job.run()
            async with self._services.database.write() as tx:
                await service.take_batch(tx, job.batch.id, self._services.worker_id, keep=False)
        except* StoreError:
            pass  # it is taken again when our hold on it has run out
        except* NotFoundError:
            pass  # its tenant was erased
        except* Exception as error:  # noqa: BLE001  (a fault of ours must not stop the other batches)
            _log.error("a batch failed", id=job.batch.id, exc_info=error)

    async def _let_go(self) -> None:
        for job in self._jobs.values():
            job.let_go()
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=_STOP_SECONDS)
            await stop_all(list(self._jobs))
