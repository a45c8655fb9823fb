"""The locks under which partitions change.

A change needs the whole table to itself for a moment, and while it waits for that, commits queue behind it.
So it does not ask while a backup or another long reader is there, soon gives up, and tries again later.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog
from sqlalchemy import text

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.transaction import Transaction

T = TypeVar("T")

WAIT_SECONDS = 0.1
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 60

_LOCK_FAILURES = "55P03", "40P01"  # a timeout and a deadlock
_HOLDERS = text("""
SELECT DISTINCT virtualtransaction FROM pg_locks
WHERE relation = 'usage_records'::regclass AND granted AND pid IS DISTINCT FROM pg_backend_pid()
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
""")

_log = structlog.get_logger()


class TryAgainError(Exception):
    """Rolls an attempt back, and has `retrying` repeat it."""


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat a transaction until it gets its locks, with ever longer pauses."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            return await attempt()
        except TryAgainError:
            pass
        except StoreError as error:
            if getattr(getattr(error.__cause__, "orig", None), "sqlstate", None) not in _LOCK_FAILURES:
                raise
        if pause >= LONGEST_PAUSE_SECONDS:
            _log.info("a change of the records' partitions waits for a backup or another long transaction")
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


async def give_way_to_long_readers(tx: Transaction) -> None:
    """Raise `TryAgainError` if a transaction holds the table for longer than a change would wait."""
    if holders := set(await tx.connection.scalars(_HOLDERS)):
        await asyncio.sleep(WAIT_SECONDS)
        if holders & set(await tx.connection.scalars(_HOLDERS)):
            raise TryAgainError


async def lock_table(tx: Transaction, *partitions: str) -> None:
    """Take the table and the partitions that are to change from everyone else."""
    await _lock(tx, partitions, f"ONLY usage_records, {', '.join(partitions)}", "ACCESS EXCLUSIVE")


async def lock_out_writers(tx: Transaction, partition: str) -> None:
    await _lock(tx, (partition,), partition, "SHARE ROW EXCLUSIVE")


async def _lock(tx: Transaction, partitions: tuple[str, ...], tables: str, mode: str) -> None:
    # Autovacuum yields only to one who has waited for a second. The first lock does, and holds up no query.
    await tx.connection.exec_driver_sql(
        f"SET LOCAL lock_timeout = '3s'; LOCK {', '.join(partitions)} IN SHARE UPDATE EXCLUSIVE MODE; "
        f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s'; SET LOCAL idle_in_transaction_session_timeout = '2s'; "
        f"LOCK {tables} IN {mode} MODE"
    )


async def hold_partitions(tx: Transaction) -> None:
    """Keep partitions from being dropped under a snapshot, which would see neither their records nor sums.

    It takes no snapshot itself, so as a transaction's first statement it leaves no gap.
    """
    if tx.is_postgresql:
        await tx.connection.exec_driver_sql("LOCK ONLY usage_records IN ACCESS SHARE MODE")
