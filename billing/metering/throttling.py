"""Long jobs write in small transactions with pauses between them, so that requests are not slowed."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from sqlalchemy import select

from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import SYSTEM_ACTOR, Transaction
from saltgate.billing.metering.tables import usage_records

_RECENT = timedelta(seconds=30)

# A pause is so many times as long as the transaction before it.
_IDLE_PAUSE = 0.25  # a gap in which the first request, or another process, can get the lock
_BUSY_PAUSE = 1.0  # requests share the worker's time with the job
_BUSY_SQLITE_PAUSE = 10.0  # each also waits for the one write lock, so few may meet the job at all
_MOST_EXTRA_SECONDS = 0.5  # beyond the transaction's own length, so that heavy traffic cannot starve the job


@asynccontextmanager
async def throttled_write(database: Database, actor: str = SYSTEM_ACTOR) -> AsyncIterator[Transaction]:
    """A write transaction for a long job. A pause follows it, which is longer while there is traffic."""
    async with database.write(actor) as tx:
        began, pause = time.monotonic(), await _pause_factor(tx)
        yield tx
    seconds = time.monotonic() - began
    await asyncio.sleep(min(pause * seconds, seconds + _MOST_EXTRA_SECONDS))


async def _pause_factor(tx: Transaction) -> float:
    """The pause, as a multiple of the transaction's time. Recent records tell of any worker's traffic."""
    is_recent = usage_records.c.id >= ids_from("req", tx.now - _RECENT)
    if not await tx.connection.scalar(select(usage_records.c.id).where(is_recent).limit(1)):
        return _IDLE_PAUSE
    return _BUSY_PAUSE if tx.is_postgresql else _BUSY_SQLITE_PAUSE
