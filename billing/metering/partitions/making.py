"""Makes partitions ahead of the clock. Each step is a transaction, which any worker may take next."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import func, select, text

from saltgate.billing.core.clock import round_down
from saltgate.billing.core.ids import first_id, is_id, time_of
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.partitions.catalog import (
    DAY,
    DEFAULT,
    END_CHECK,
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

AHEAD = 3 * DAY
MOST_SCANNED_BYTES = 128 * 2**20  # of a partition that PostgreSQL checks while commits wait

# A query with no range of ids plans for each partition, and takes four locks on it.
MOST_DAILY = 100
WIDE = 90 * DAY  # the span of a new partition while there are that many

_LOCK_ID = int.from_bytes(b"saltpart")
_END_CHECK = text(f"""
SELECT conname, convalidated FROM pg_constraint
WHERE conrelid = '{FIRST}'::regclass AND starts_with(conname, '{END_CHECK}')
""")


async def make_partitions(database: Database) -> None:
    """Return when the next days have their partitions, or another worker is making them."""

    async def step() -> bool:
        async with database.write() as tx:
            if not await may_change_partitions(tx):
                return False
            if not await tx.scalar_one(select(func.pg_try_advisory_xact_lock(_LOCK_ID))):
                return False
            partitions = await list_partitions(tx)
            if partitions and partitions[0].end == NO_END:
                return await _end_the_first(tx)
            return await _add_one(tx, partitions)

    while await retrying(step):
        pass


def first_missing_day(partitions: list[Partition], now: datetime) -> datetime:
    day = round_down(now, DAY)
    for one in partitions:
        if round_down(one.start, DAY) <= day < one.end:
            day = one.end
    return day


async def _add_one(tx: Transaction, partitions: list[Partition]) -> bool:
    day = first_missing_day(partitions, tx.now)
    if day > tx.now + AHEAD or await size_of(tx, DEFAULT) > MOST_SCANNED_BYTES:
        return False
    end = day + (DAY if len(partitions) < MOST_DAILY else WIDE)
    end = min([end, *(round_down(one.start, DAY) for one in partitions if one.start > day)])
    while await tx.scalar_one(text(f"SELECT {bound(end)} <= {bound(day)}")):  # in Danish, "aa" follows "f"
        end += DAY
    await give_way_to_long_readers(tx)
    await lock_table(tx, DEFAULT)
    # Records that came before their partition move into it. If they are too many, it begins after some.
    theirs = f"SELECT id FROM {DEFAULT} WHERE id >= {bound(day)} AND id < {bound(end)}"
    staying = await tx.connection.scalar(text(f"{theirs} ORDER BY id DESC OFFSET {MOST_MOVED} LIMIT 1"))
    start = time_of(staying) + timedelta.resolution if staying else day
    early = await take_out(tx, f"id >= {bound(start)} AND id < {bound(end)}")
    await tx.connection.exec_driver_sql(
        f"CREATE TABLE usage_records_{start:%Y%m%d} PARTITION OF usage_records "
        f"FOR VALUES FROM ({bound(start)}) TO ({bound(end)})"
    )
    await put_back(tx, early)
    return True


async def _end_the_first(tx: Transaction) -> bool:
    """Take a step toward an end for the first partition, which the migration left without one.

    PostgreSQL reads a partition to check its range, unless a constraint proves it. So a large one gets such a
    constraint, some days ahead, and that is validated while commits go on.
    """
    check, is_valid = (await tx.connection.execute(_END_CHECK)).first() or (None, False)
    end = datetime.strptime(check[-8:], "%Y%m%d").replace(tzinfo=UTC) if check else None
    if end and not is_valid and end > tx.now + AHEAD - DAY:
        await tx.connection.exec_driver_sql(f"ALTER TABLE {FIRST} VALIDATE CONSTRAINT {check}")
        return True
    await give_way_to_long_readers(tx)
    await lock_table(tx, FIRST, DEFAULT)
    drop_check = [f"ALTER TABLE {FIRST} DROP CONSTRAINT {check}"] if check else []
    if end and is_valid:
        changes = [_set_end(end), *drop_check]
    elif await size_of(tx, FIRST) <= MOST_SCANNED_BYTES:
        changes = [_set_end(await _midnight_after_all(tx, round_down(tx.now, DAY))), *drop_check]
    else:
        end = await _midnight_after_all(tx, round_down(tx.now, DAY) + AHEAD + DAY)
        constraint = f"{END_CHECK}{end:%Y%m%d} CHECK (id < {bound(end)})"
        changes = [*drop_check, f"ALTER TABLE {FIRST} ADD CONSTRAINT {constraint} NOT VALID"]
    await tx.connection.exec_driver_sql("; ".join(changes))
    return True


def _set_end(end: datetime) -> str:
    return (
        f"ALTER TABLE usage_records DETACH PARTITION {FIRST}; "
        f"ALTER TABLE usage_records ATTACH PARTITION {FIRST} FOR VALUES FROM (MINVALUE) TO ({bound(end)})"
    )


async def _midnight_after_all(tx: Transaction, earliest: datetime) -> datetime:
    """The first midnight, from `earliest` on, that follows all of the first partition's ids."""
    query = text(f"SELECT max(id) FROM {FIRST} WHERE id >= :least")
    newest = await tx.connection.scalar(query, {"least": first_id("req", earliest)})
    return round_down(time_of(newest), DAY) + DAY if newest and is_id(newest) else earliest
