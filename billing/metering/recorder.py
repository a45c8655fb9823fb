import asyncio
from collections.abc import Sequence

from billing.errors import StoreError
from billing.metering.schemas import UsageRecord
from billing.metering.service import post_usage
from billing.store.database import Database

_RETRY_DELAYS = (0.05, 0.25, 1.0, 2.0, 4.0, 8.0)


class UsageRecorder:
    """Group commit: the records that arrive during one write share the next, and its one sync to disk."""

    def __init__(self, database: Database, retry_delays: Sequence[float] = _RETRY_DELAYS) -> None:
        self._database = database
        self._retry_delays = retry_delays
        self._turn = asyncio.Lock()
        self._gathering: list[UsageRecord] = []
        self._next_write: asyncio.Task[None] | None = None

    async def record(self, record: UsageRecord) -> None:
        """Return once the record is durable, or raise `StoreError`."""
        self._gathering.append(record)
        if self._next_write is None:
            self._next_write = asyncio.create_task(self._write_in_turn())
        await asyncio.shield(self._next_write)

    async def _write_in_turn(self) -> None:
        async with self._turn:
            records, self._gathering, self._next_write = self._gathering, [], None
            # A connection that broke may have committed first. Posting is idempotent, so just go again.
            for delay in self._retry_delays:
                try:
                    return await self._write(records)
                except StoreError:
                    await asyncio.sleep(delay)
            return await self._write(records)

    async def _write(self, records: list[UsageRecord]) -> None:
        async with self._database.write() as tx:
            await post_usage(tx, records)
