"""Which partitions there are. PostgreSQL's catalog is the only list of them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlalchemy import func, select, text

from saltgate.billing.core.clock import UNIX_EPOCH
from saltgate.billing.core.ids import first_id, time_of
from saltgate.billing.core.store.transaction import Transaction

DAY = timedelta(days=1)
NO_END = datetime.max.replace(tzinfo=UTC)

FIRST = "usage_records_first"  # all that was there at the migration, or came with a restore
DEFAULT = "usage_records_default"  # any record that no other partition takes

_PARTITIONS = text("""
SELECT relname, pg_get_expr(relpartbound, 0), EXISTS (SELECT FROM pg_trigger WHERE tgrelid = inhrelid
    AND tgname = 'forget_sums' AND tgenabled = 'A')
FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid WHERE inhparent = 'usage_records'::regclass
""")
# The query sees the catalog as of the snapshot, and the function sees it as it is now.
_DROPPED = text("""
SELECT pg_get_expr(relpartbound, 0) FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid
WHERE inhparent = 'usage_records'::regclass AND pg_relation_filenode(inhrelid) IS NULL
""")
_IS_OWNER = text("SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'usage_records'::regclass")
_RANGE = re.compile(r"FOR VALUES FROM \((?:MINVALUE|'(\w+)')\) TO \((?:MAXVALUE|'(\w+)')\)")


@dataclass(frozen=True)
class Partition:
    """It has the ids that were made from `start` until `end`, which is a midnight in UTC.

    `is_watched` says that it has the trigger which discards its sums when a record changes.
    """

    name: str
    start: datetime
    end: datetime
    is_watched: bool


async def list_partitions(tx: Transaction) -> list[Partition]:
    """All but the default one, oldest first."""
    partitions = []
    for name, bounds, is_watched in await tx.connection.execute(_PARTITIONS):
        if found := _RANGE.fullmatch(bounds):
            start = time_of(found[1]) if found[1] else UNIX_EPOCH
            partitions.append(Partition(name, start, time_of(found[2]) if found[2] else NO_END, is_watched))
    return sorted(partitions, key=lambda one: one.start)


async def end_of_dropped(tx: Transaction) -> datetime | None:
    """The end of the partitions that were dropped since the transaction took its snapshot, if any were."""
    ranges = map(_RANGE.fullmatch, await tx.connection.scalars(_DROPPED))
    return max((time_of(found[2]) if found[2] else tx.now for found in ranges if found), default=None)


async def may_change_partitions(tx: Transaction) -> bool:
    """Only the table's owner may. For anyone else, as on SQLite, pruning deletes row by row."""
    return tx.is_postgresql and bool(await tx.scalar_one(_IS_OWNER))


async def size_of(tx: Transaction, name: str) -> int:
    return int(await tx.scalar_one(select(func.pg_relation_size(func.to_regclass(name)))))


def bound(moment: datetime) -> str:
    """The least id of that moment, as SQL, since a table's definition takes no parameters."""
    return f"'{first_id('req', moment)}'"


def is_partition(table_name: str) -> bool:
    return bool(re.fullmatch(r"usage_records_(first|default|\d{8})", table_name))
