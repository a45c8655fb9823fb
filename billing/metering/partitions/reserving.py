"""Keeps a range of ids out of a large partition, so that the range can go to another.

PostgreSQL would read the whole partition for such ids while commits wait, unless a constraint proves that it
has none. So it gets one, which is validated while commits go on. Meanwhile a record in the range is spooled.
"""

import re
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import text

from saltgate.billing.core.ids import time_of
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.partitions.catalog import DAY, NO_END, bound

CONSTRAINT = "ck_usage_records_reserved"
TIME_TO_VALIDATE = DAY

_DEFINITION = text(f"""
SELECT pg_get_constraintdef(oid), convalidated FROM pg_constraint
WHERE conrelid = to_regclass(:partition) AND conname = '{CONSTRAINT}'
""")


@dataclass(frozen=True)
class Reservation:
    is_valid: bool
    start: datetime
    end: datetime = NO_END

    def awaits_validation(self, now: datetime) -> bool:
        """One whose records are due too soon for that is released instead."""
        return not self.is_valid and self.start > now + TIME_TO_VALIDATE


async def reservation_in(tx: Transaction, partition: str) -> Reservation | None:
    found = (await tx.connection.execute(_DEFINITION, {"partition": partition})).first()
    return Reservation(found[1], *map(time_of, re.findall(r"req_\w+", found[0]))) if found else None


async def reserve(tx: Transaction, partition: str, start: datetime, end: datetime = NO_END) -> None:
    outside = f"id < {bound(start)}" + ("" if end == NO_END else f" OR id >= {bound(end)}")
    await _alter(tx, partition, f"ADD CONSTRAINT {CONSTRAINT} CHECK ({outside}) NOT VALID")


async def validate(tx: Transaction, partition: str) -> None:
    await _alter(tx, partition, f"VALIDATE CONSTRAINT {CONSTRAINT}")


async def release(tx: Transaction, partition: str) -> None:
    await _alter(tx, partition, f"DROP CONSTRAINT IF EXISTS {CONSTRAINT}")


async def _alter(tx: Transaction, partition: str, change: str) -> None:
    await tx.connection.exec_driver_sql(f"ALTER TABLE {partition} {change}")
