"""Adds a partition's records up ahead of time, so that dropping it need not read them.

The sums count only while the partition has its row in `summed_partitions`. A trigger deletes that row in the
transaction of any change to a record, so sums that still have it under the table's lock are complete.
Callers hold the lock of the `pruning` row.
"""

from datetime import datetime

from msgspec import Struct
from sqlalchemy import func, select, text

from saltgate.billing.core.clock import QUARTER_HOUR
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.partitions.catalog import DEFAULT, Partition
from saltgate.billing.metering.partitions.locks import (
    TryAgainError,
    give_way_to_long_readers,
    lock_out_writers,
    lock_table,
)
from saltgate.billing.metering.partitions.moving import MOST_MOVED, put_back, take_out
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.metering.tables import partition_sums, pruned_usage, summed_partitions, usage_records

RECORDS_AT_ONCE = 10_000

_KEY = ", ".join(column.name for column in pruned_usage.primary_key)
_LINE = ", ".join(one.name for one in pruned_usage.primary_key if one.name not in ("meter", "ttl"))
_WATCHED = ", ".join(one.name for one in usage_records.c if one.name not in ("end_user", "tags"))
_SECONDS = QUARTER_HOUR.seconds

# `roll_up` in SQL, since a worker could not read records as fast as all of them write. A test holds it equal.
# The meters that every record has are added up before they become rows, which takes a third of the time.
_ADD_SOME = f"""
WITH chunk AS MATERIALIZED (
    SELECT id, created_at, tenant_id, billing_epoch, key_id, model, tier, price_id, tokens::jsonb,
        nullif(units::jsonb, 'null') AS units, coalesce(member, '') AS member,
        to_timestamp(floor(date_part('epoch', created_at) / {_SECONDS}) * {_SECONDS}) AS start
    FROM {{partition}} WHERE id > :after ORDER BY id LIMIT :limit
),
common AS (
    SELECT {_LINE}, count(*) AS requests, sum((tokens -> 'uncached')::bigint) AS uncached,
        sum((tokens -> 'cache_read')::bigint) AS cache_read, sum((tokens -> 'output')::bigint) AS output
    FROM chunk WHERE created_at < :before GROUP BY {_LINE}
),
usage AS (
    SELECT {_KEY}, used FROM common, LATERAL (
        VALUES ('{REQUEST_METER}', '', requests), ('uncached', '', uncached), ('cache_read', '', cache_read),
            ('output', '', output)
    ) AS meters (meter, ttl, used)
    UNION ALL
    SELECT {_KEY}, used::bigint FROM chunk, LATERAL (
        SELECT 'cache_write', key, value FROM jsonb_each(tokens -> 'cache_write')
        UNION ALL SELECT key, '', value FROM jsonb_each(units)
    ) AS meters (meter, ttl, used)
    WHERE created_at < :before AND (tokens -> 'cache_write' <> jsonb_build_object() OR units IS NOT NULL)
),
added AS (
    INSERT INTO partition_sums (partition_name, {_KEY}, quantity)
    SELECT :name, {_KEY}, sum(used) FROM usage WHERE used <> 0 GROUP BY {_KEY}
    ON CONFLICT (partition_name, {_KEY}) DO UPDATE SET quantity = partition_sums.quantity + excluded.quantity
)
SELECT max(id), count(*), array_agg(id) FILTER (WHERE created_at >= :before) FROM chunk
"""
_COUNT_AS_PRUNED = text(f"""
WITH sums AS (DELETE FROM partition_sums WHERE partition_name = :name RETURNING *),
added AS (
    INSERT INTO pruned_usage ({_KEY}, quantity) SELECT {_KEY}, quantity FROM sums
    ON CONFLICT ({_KEY}) DO UPDATE SET quantity = pruned_usage.quantity + excluded.quantity
)
SELECT coalesce(sum(quantity), 0) FROM sums WHERE meter = '{REQUEST_METER}'
""")


class Progress(Struct, frozen=True):
    """How far a partition is summed: its records up to `summed_to`, but for those in `later_ids`.

    Those arrived in the partition's time and were admitted at `admitted_before` or later, so they outlive it.
    """

    admitted_before: datetime
    summed_to: str
    later_ids: list[str]
    is_finished: bool

    def allows_a_drop(self, before: datetime) -> bool:
        return self.admitted_before <= before and len(self.later_ids) <= MOST_MOVED


async def progress_of(tx: Transaction, partition: Partition) -> Progress | None:
    query = select(*summed_partitions.c[Progress.__struct_fields__])
    row = (await tx.connection.execute(query.where(summed_partitions.c.name == partition.name))).first()
    return Progress(*row) if row and partition.is_watched else None  # a restore brings rows, but no trigger


async def begin_sums(tx: Transaction, partition: Partition, admitted_before: datetime) -> None:
    await tx.delete(partition_sums, partition_sums.c.partition_name == partition.name)
    await lock_out_writers(tx, partition.name)  # one that is under way has found no row to delete
    if not partition.is_watched:
        await tx.connection.exec_driver_sql(
            f"CREATE TRIGGER forget_sums AFTER INSERT OR DELETE OR UPDATE OF {_WATCHED} ON {partition.name} "
            "FOR EACH ROW EXECUTE FUNCTION forget_partition_sums(); "
            f"CREATE TRIGGER forget_all_sums AFTER TRUNCATE ON {partition.name} "
            "EXECUTE FUNCTION forget_partition_sums(); "
            f"ALTER TABLE {partition.name} ENABLE ALWAYS TRIGGER forget_sums"
        )
    await tx.delete(summed_partitions, summed_partitions.c.name == partition.name)
    await tx.add(summed_partitions, Progress(admitted_before, "", [], is_finished=False), name=partition.name)


async def sum_some(tx: Transaction, partition: Partition, progress: Progress) -> None:
    values = {"after": progress.summed_to, "before": progress.admitted_before, "limit": RECORDS_AT_ONCE}
    await tx.connection.exec_driver_sql("SET LOCAL jit = off")  # compiling it takes longer than it saves
    statement = text(_ADD_SOME.format(partition=partition.name))
    last_id, count, later = (await tx.connection.execute(statement, values | {"name": partition.name})).one()
    later_ids = progress.later_ids + (later or [])
    await tx.update(
        summed_partitions,
        summed_partitions.c.name == partition.name,
        summed_to=last_id or progress.summed_to,
        later_ids=later_ids,
        is_finished=count < RECORDS_AT_ONCE or len(later_ids) > MOST_MOVED,
    )


async def drop_summed(tx: Transaction, partition: Partition, progress: Progress) -> int:
    """Drop a partition and add its sums to `pruned_usage`. Returns how many records that deleted."""
    await give_way_to_long_readers(tx)
    count = int(await tx.scalar_one(_COUNT_AS_PRUNED, {"name": partition.name}))
    await _forget_orphans(tx)
    await lock_table(tx, partition.name, DEFAULT)
    if not await tx.delete(summed_partitions, summed_partitions.c.name == partition.name):
        raise TryAgainError  # a record has changed
    later = await take_out(tx, "id = ANY (:ids)", ids=progress.later_ids) if progress.later_ids else []
    await tx.connection.exec_driver_sql(f"DROP TABLE {partition.name}")
    await put_back(tx, later)
    return count


async def _forget_orphans(tx: Transaction) -> None:
    """Delete the sums that a restore brought without their partitions."""
    name = summed_partitions.c.name
    deletion = summed_partitions.delete().where(func.to_regclass(name).is_(None))
    gone = await tx.connection.scalars(deletion.returning(name))
    await tx.delete(partition_sums, partition_sums.c.partition_name.in_(gone.all()))
