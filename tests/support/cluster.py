"""Workers in the test's own process, with a clock that moves only when told to."""

import asyncio
import os
import time
from functools import partial

from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.ledger.schemas import NewCredit
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.gateway.admission.shards import flush_all
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.services import Services


def fixed(names):
    return {name: ModelDefinition(name, "scripted") for name in names}


class Cluster:
    def __init__(self, stack, books, redis, folder, backends, **settings):
        self.books, self.redis, self.workers = books, redis, []
        self._stack, self._folder, self._backends, self._settings = stack, folder, backends, settings

    @property
    def links(self):
        return [link for worker in self.workers for link in worker._shards.links]

    async def start(self, host, *, shared=True):
        backends = self._backends()
        config = GatewayConfig(
            models=fixed(backends),
            database_url=self.books.url,
            redis_url=self.redis.url if shared else None,
            data_dir=self._folder / host,
            **self._settings,
        )
        worker = Services(config, "test", backends, lambda: self.books.now)
        worker.backends = backends
        await self._stack.enter_async_context(worker.running())
        self.workers.append(worker)
        await eventually(lambda: all(one.is_ready for one in self.workers))
        return worker

    async def restart(self):
        while self.workers:
            await self.workers.pop().close()
        for host in ("one", "two") if self.redis else ("one",):
            await self.start(host, shared=bool(self.redis))

    async def refresh(self):
        for worker in self.workers:
            await worker.catalog.refresh()

    async def kill(self, worker):
        """As the kernel would leave it: silent, with its files closed and nothing tidied up."""
        self.workers.remove(worker)
        for job in worker._jobs:
            job.cancel()
        await asyncio.wait(worker._jobs)
        for link in worker._shards.links:
            link.store.apply = lambda _batch: asyncio.Future()
            link.flush = partial(asyncio.sleep, 0, False)  # or the loop could not end its requests
        worker.inference._running.clear()
        worker._closing = asyncio.create_task(worker.database.close())
        os.close(worker._spool._descriptor)
        await worker._shards.close()

    async def caller(self, credit=None, **fields):
        caller = await self.books.caller(billing="prepaid" if credit else "postpaid", **fields)
        if credit:
            await self.books.do(credit_tenant, caller.tenant.id, NewCredit(Amount(credit), "first"))
        await self.refresh()
        return caller

    async def pass_time(self, span_ms):
        for passed in range(0, span_ms, 1000):
            self.books.advance(milliseconds=min(1000, span_ms - passed))
            await flush_all(self.links)
        await asyncio.sleep(0.6)

    async def recover(self):
        """Has each worker notice what became of the store, and waits until they have made it whole."""

        async def is_whole():
            await flush_all(self.links)
            return all(one.is_ready for one in self.workers) and not any(
                not link.is_open or link.latest.lacks_leases or link.latest.overdue for link in self.links
            )

        await eventually(is_whole)


async def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)
