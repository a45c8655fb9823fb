"""A worker's jobs on the table of records: making partitions, summing them and pruning."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import structlog

from saltgate.billing.core.clock import QUARTER_HOUR
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.partitions.dropping import sum_ahead
from saltgate.billing.metering.partitions.making import make_partitions
from saltgate.billing.metering.pruning import prune_records

_STATEMENT_SECONDS = 24 * 3600  # one statement reads all records from before the migration

_log = structlog.get_logger()


class RecordUpkeep:
    def __init__(self, database: Database, database_url: str) -> None:
        self._database = database
        self._url = database_url

    async def keep_partitioning(self) -> None:
        async def look_ahead(database: Database) -> None:
            await make_partitions(database)
            await sum_ahead(database)

        await self._repeat(look_ahead)

    async def keep_pruning(self, age: timedelta, spool_folder: Path) -> None:
        await self._repeat(lambda database: prune_records(database, age, spool_folder))

    @asynccontextmanager
    async def _with_long_deadline(self) -> AsyncIterator[Database]:
        if not self._database.is_postgresql:
            yield self._database  # it has no deadline, and keeps this process's writers in order
            return
        database = Database(self._url, self._database.clock, statement_seconds=_STATEMENT_SECONDS)
        try:
            yield database
        finally:
            await database.close()

    async def _repeat(self, job: Callable[[Database], Awaitable[object]]) -> None:
        while True:
            try:
                async with self._with_long_deadline() as database:
                    await job(database)
            except StoreError as error:
                _log.warning("the upkeep of request records has to wait", error=str(error))
            await asyncio.sleep(QUARTER_HOUR.total_seconds())
