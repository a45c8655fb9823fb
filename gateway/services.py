import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from billing.catalog import Catalog
from billing.metering.recorder import UsageRecorder
from billing.store.database import Database
from billing.store.transaction import Transaction
from gateway.backends.embedded import EmbeddedBackend
from gateway.inference.service import Inference


class Services:
    """The long-lived parts of one HTTP worker."""

    def __init__(
        self, database: Database, backends: Mapping[str, EmbeddedBackend], fixed_admin_hash: bytes | None
    ) -> None:
        self.database = database
        self.backends = backends
        self.catalog = Catalog(database, fixed_admin_hash)
        self._recorder = UsageRecorder(database)
        self._jobs: list[asyncio.Task[None]] = []
        self.inference = Inference(backends, self.catalog, self._recorder, database.clock)
        self.started_at = database.clock()

    @property
    def is_ready(self) -> bool:
        return self.inference.can_bill and all(one.is_connected for one in self.backends.values())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.catalog.refresh()
        jobs = [self.catalog.follow(), *(backend.stay_connected() for backend in self.backends.values())]
        self._jobs = [asyncio.create_task(job) for job in jobs]
        try:
            yield
        finally:
            await self.inference.cancel_and_settle()  # all clients have left, so they pay for what was done
            await self.cut_short()
            await self._recorder.close()
            await self.database.close()

    async def cut_short(self) -> None:
        """Let go of the engines. Running requests then fail through our fault, and are settled as that."""
        for job in self._jobs:
            job.cancel()
        await asyncio.wait(self._jobs)
        await self.inference.cancel_and_settle()

    @asynccontextmanager
    async def change(self) -> AsyncIterator[Transaction]:
        """A transaction whose changes are in effect on this worker when the block ends."""
        async with self.database.write() as tx:
            yield tx
        await self.catalog.refresh()
