"""Deletes old request records, and keeps what they came to so that the books can still be checked."""

import asyncio
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from msgspec import Struct
from sqlalchemy import func, or_, select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import SYSTEM_ACTOR, Transaction
from saltgate.billing.metering.attribution.erasure import forget_erasures
from saltgate.billing.metering.partitions.catalog import DAY
from saltgate.billing.metering.partitions.dropping import drop_partitions
from saltgate.billing.metering.repository import add_rollups
from saltgate.billing.metering.rollups import roll_up
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.spool import read_spool, spool_files
from saltgate.billing.metering.tables import pruned_usage, pruning, receipts, usage_records
from saltgate.billing.metering.throttling import throttled_write

RECORDS_AT_ONCE = 500

Obstacle = Literal["spool", "idempotency_key"]

_records = usage_records.c


class Pruned(Struct, frozen=True):
    """What a pruning deleted. If `before` is earlier than was asked, `held_back_by` says why."""

    before: datetime
    held_back_by: Obstacle | None
    records: int


class _PruningRequest(Struct, frozen=True):
    older_than_days: int
    before: datetime


async def prune_records(
    database: Database, age: timedelta, spool_folder: Path, actor: str = SYSTEM_ACTOR
) -> Pruned:
    """Delete the records older than `age`. It may be cut off anywhere, and run by several at once.

    On PostgreSQL it goes by whole days in UTC, so that it can drop their partitions.
    """
    before, obstacle = await _limit(database, age, spool_folder)
    # In a transaction of its own, so that whoever finds a record gone also finds the horizon past it.
    async with database.write(actor) as tx:
        is_behind = or_(pruning.c.horizon.is_(None), pruning.c.horizon < before)
        await tx.connection.execute(pruning.update().where(is_behind).values(horizon=before))
        await forget_erasures(tx, before)
        if actor != SYSTEM_ACTOR:
            await audit(tx, "records.prune", None, usage_records.name, _PruningRequest(age.days, before))
    count, last_id = await drop_partitions(database, before), ""
    while True:
        async with throttled_write(database) as tx:
            ids = await _prune_some(tx, before, last_id)
        if not ids:
            return Pruned(before, obstacle, count)
        count, last_id = count + len(ids), max(ids)


async def _limit(database: Database, age: timedelta, folder: Path) -> tuple[datetime, Obstacle | None]:
    """How far pruning may go: a spool's replay and an idempotent retry each still need their record."""
    spooled = await asyncio.to_thread(_oldest_spooled, folder)
    async with database.read() as tx:
        with_receipts = usage_records.join(receipts, receipts.c.request_id == _records.id)
        query = select(func.min(_records.created_at)).select_from(with_receipts)
        retriable = await tx.connection.scalar(query.where(receipts.c.expires_at > tx.now))
    limits: dict[Obstacle | None, datetime | None] = {
        None: tx.now - age,
        "spool": spooled,
        "idempotency_key": retriable,
    }
    step = DAY if database.is_postgresql else QUARTER_HOUR
    return min(((round_down(at, step), why) for why, at in limits.items() if at), key=lambda limit: limit[0])


def _oldest_spooled(folder: Path) -> datetime | None:
    waiting = (posting for path in spool_files(folder) for posting in read_spool(path)[0])
    return min((posting.record.created_at for posting in waiting), default=None)


async def _prune_some(tx: Transaction, before: datetime, after_id: str) -> list[str]:
    await tx.connection.execute(select(pruning).with_for_update())  # two at once could deadlock
    is_old = _records.id > after_id, _records.id < ids_from("req", before), _records.created_at < before
    some = select(_records.id).where(*is_old).order_by(_records.id).limit(RECORDS_AT_ONCE)
    deletion = usage_records.delete().where(*is_old, _records.id.in_(some)).returning(usage_records)
    rows = (await tx.connection.execute(deletion)).mappings().all()
    if rows:
        await add_rollups(tx, pruned_usage, roll_up(map(UsageRecord.with_epoch, rows)))
    return [row["id"] for row in rows]
