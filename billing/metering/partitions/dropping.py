"""Takes partitions through their sums to their drop, in transactions that any worker may take next."""

from datetime import datetime, timedelta

from sqlalchemy import select

from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.partitions.catalog import (
    DAY,
    Partition,
    list_partitions,
    may_change_partitions,
)
from saltgate.billing.metering.partitions.locks import retrying
from saltgate.billing.metering.partitions.sums import begin_sums, drop_summed, progress_of, sum_some
from saltgate.billing.metering.tables import pruning
from saltgate.billing.metering.throttling import throttled_write

_CLOSED_AFTER = timedelta(hours=1)  # by then, few requests of a day still run


async def drop_partitions(database: Database, before: datetime) -> int:
    """Drop the partitions that end by `before`, and return how many records that deleted.

    It makes the sums that are missing, and waits for backups to end.
    """

    async def step() -> int | None:
        async with throttled_write(database) as tx:
            if not await may_change_partitions(tx):
                return None
            await tx.connection.execute(select(pruning).with_for_update())
            for partition in [one for one in await list_partitions(tx) if one.end <= before]:
                if await _sum_further(tx, partition, before):
                    return 0
                if (progress := await progress_of(tx, partition)) is None:
                    return 0  # a record has just changed
                if progress.allows_a_drop(before):
                    return await drop_summed(tx, partition, progress)
            return None

    count = 0
    while (dropped := await retrying(step)) is not None:
        count += dropped
    return count


async def sum_ahead(database: Database) -> None:
    """Sum the partition that pruning will drop next, unless another worker is at it or nothing is pruned."""

    async def step() -> bool:
        async with throttled_write(database) as tx:
            if not await may_change_partitions(tx):
                return False
            horizon = await tx.connection.scalar(select(pruning.c.horizon).with_for_update(skip_locked=True))
            for partition in await list_partitions(tx) if horizon else []:
                if horizon < partition.end <= min(horizon + DAY, tx.now - _CLOSED_AFTER):
                    return await _sum_further(tx, partition, partition.end)
            return False

    while await retrying(step):
        pass


async def _sum_further(tx: Transaction, partition: Partition, admitted_before: datetime) -> bool:
    """Take a step toward a partition's sums, or return false if none is left."""
    if (progress := await progress_of(tx, partition)) is None:
        await begin_sums(tx, partition, admitted_before)
    elif progress.is_finished:
        return False
    else:
        await sum_some(tx, partition, progress)
    return True
