"""Makes partitions ahead of the clock. Each step is a transaction, which any worker may take next."""

from datetime import datetime, timedelta

from sqlalchemy import func, select, text

from saltgate.billing.core.clock import round_down
from saltgate.billing.core.ids import first_id, is_id, time_of
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.partitions.catalog import (
    DAY,
    DEFAULT,
    FIRST,
    NO_END,
    Partition,
    bound,
    list_partitions,
    may_change_partitions,
    size_of,
)
from saltgate.billing.metering.partitions.locks import give_way_to_long_readers, lock_table, retrying
from saltgate.billing.metering.partitions.moving import MOST_MOVED, put_back, take_out
from saltgate.billing.metering.partitions.reserving import (
    TIME_TO_VALIDATE,
    Reservation,
    release,
    reservation_in,
    reserve,
    validate,
)

AHEAD = 3 * DAY
MOST_SCANNED_BYTES = 128 * 2**20  # of a partition that PostgreSQL checks while commits wait

# A query with no range of ids plans for each partition, and takes four locks on it.
MOST_DAILY = 100
WIDE = 90 * DAY  # the span of a new partition while there are that many

_LOCK_ID = int.from_bytes(b"saltpart")


async def make_partitions(database: Database) -> None:
    """Return when the next days have their partitions, or another worker is making them."""

    async def step() -> bool:
        async with database.write() as tx:
            if not await may_change_partitions(tx):
                return False
            if not await tx.scalar_one(select(func.pg_try_advisory_xact_lock(_LOCK_ID))):
                return False
            return await _take_a_step(tx)

    while await retrying(step):
        pass


async def _take_a_step(tx: Transaction) -> bool:
    """Return false if none is left."""
    partitions = await list_partitions(tx)
    first_has_no_end = bool(partitions) and partitions[0].end == NO_END
    catch_all = FIRST if first_has_no_end else DEFAULT
    reserved = await reservation_in(tx, catch_all)
    if reserved and reserved.awaits_validation(tx.now):
        await validate(tx, catch_all)
    elif first_has_no_end:
        await _end_the_first(tx, reserved)
    elif reserved:
        await _lock_unless_in_use(tx, DEFAULT)
        if reserved.is_valid:
            await _create(tx, reserved.start, reserved.end)
        await release(tx, DEFAULT)
    else:
        return await _add_one(tx, partitions)
    return True


async def _add_one(tx: Transaction, partitions: list[Partition]) -> bool:
    """Make the next partition that is missing. Beside a large default partition, only reserve its range."""
    is_large = await size_of(tx, DEFAULT) > MOST_SCANNED_BYTES
    day = _first_missing_day(partitions, tx.now + TIME_TO_VALIDATE + DAY if is_large else tx.now)
    if day > tx.now + AHEAD:
        return False
    end = day + (DAY if len(partitions) < MOST_DAILY else WIDE)
    end = min([end, *(round_down(one.start, DAY) for one in partitions if one.start > day)])
    while await tx.scalar_one(text(f"SELECT {bound(end)} <= {bound(day)}")):  # in Danish, "aa" follows "f"
        end += DAY
    await _lock_unless_in_use(tx, DEFAULT)
    # Records that came before their partition move into it. If they are too many, it begins after some.
    theirs = f"SELECT id FROM {DEFAULT} WHERE id >= {bound(day)} AND id < {bound(end)} ORDER BY id DESC"
    staying = await tx.connection.scalar(text(f"{theirs} OFFSET {0 if is_large else MOST_MOVED} LIMIT 1"))
    start = time_of(staying) + timedelta.resolution if staying else day
    if is_large:
        await reserve(tx, DEFAULT, start, end)
    else:
        early = await take_out(tx, f"id >= {bound(start)} AND id < {bound(end)}")
        await _create(tx, start, end)
        await put_back(tx, early)
    return True


def _first_missing_day(partitions: list[Partition], earliest: datetime) -> datetime:
    day = round_down(earliest, DAY)
    for one in partitions:
        if round_down(one.start, DAY) <= day < one.end:
            day = one.end
    return day


async def _create(tx: Transaction, start: datetime, end: datetime) -> None:
    await tx.connection.exec_driver_sql(
        f"CREATE TABLE usage_records_{start:%Y%m%d} PARTITION OF usage_records "
        f"FOR VALUES FROM ({bound(start)}) TO ({bound(end)})"
    )


async def _end_the_first(tx: Transaction, reserved: Reservation | None) -> None:
    """Give the first partition the end that the migration left out. If it is large, only reserve the rest."""
    await _lock_unless_in_use(tx, FIRST, DEFAULT)
    today = round_down(tx.now, DAY)
    if reserved:
        if reserved.is_valid:
            await _set_end(tx, reserved.start)
        await release(tx, FIRST)
    elif await size_of(tx, FIRST) > MOST_SCANNED_BYTES:
        await reserve(tx, FIRST, await _midnight_after_all(tx, today + AHEAD + DAY))
    else:
        await _set_end(tx, await _midnight_after_all(tx, today))


async def _lock_unless_in_use(tx: Transaction, *partitions: str) -> None:
    await give_way_to_long_readers(tx)
    await lock_table(tx, *partitions)


async def _set_end(tx: Transaction, end: datetime) -> None:
    await tx.connection.exec_driver_sql(
        f"ALTER TABLE usage_records DETACH PARTITION {FIRST}; "
        f"ALTER TABLE usage_records ATTACH PARTITION {FIRST} FOR VALUES FROM (MINVALUE) TO ({bound(end)})"
    )


async def _midnight_after_all(tx: Transaction, earliest: datetime) -> datetime:
    """The first midnight, from `earliest` on, that follows all of the first partition's ids."""
    query = text(f"SELECT max(id) FROM {FIRST} WHERE id >= :least")
    newest = await tx.connection.scalar(query, {"least": first_id("req", earliest)})
    return round_down(time_of(newest), DAY) + DAY if newest and is_id(newest) else earliest
