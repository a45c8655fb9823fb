"""Takes end users and tags off usage. What it cost stays in every sum."""

from datetime import datetime

from msgspec import UNSET, Struct, UnsetType
from sqlalchemy import ColumnElement, or_, select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant_locked, lock_tenants, mark_tenant_changed
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.attribution import service
from saltgate.billing.metering.attribution.names import OTHERS
from saltgate.billing.metering.attribution.rollups import AttributedRollup, NameTotal
from saltgate.billing.metering.attribution.tables import (
    attributed_spending,
    attributed_usage,
    erased_end_users,
    name_counts,
)
from saltgate.billing.metering.record_times import admitted_between
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.tables import usage_records
from saltgate.billing.metering.throttling import throttled_write

RECORDS_AT_ONCE = 1000

SUMS_BY_NAME = attributed_usage, attributed_spending, name_counts

_records = usage_records.c
_IS_ATTRIBUTED = or_(_records.end_user.is_not(None), _records.tags.is_not(None))


class EndUserErasure(Struct, frozen=True):
    """`requests` is how many were counted under the end user's name, those that are pruned too."""

    tenant_id: str
    erased_at: datetime
    requests: int


class _Erased(Struct, frozen=True):
    requests: int


class _Names(Struct, frozen=True):
    id: str
    end_user: str | None
    tags: list[str] | UnsetType


async def rename_records(database: Database, tenant_id: str, name: str) -> None:
    """Rename an end user's records in small transactions, which leaves `move_to_others` few or none."""
    some = select(_records.id).where(*_of(tenant_id, name)).limit(RECORDS_AT_ONCE)
    renamed = RECORDS_AT_ONCE
    while renamed == RECORDS_AT_ONCE:
        async with throttled_write(database) as tx:
            await lock_tenants(tx, [tenant_id])  # two at once could deadlock
            renamed = await tx.update(usage_records, _records.id.in_(some), end_user=OTHERS)


async def move_to_others(tx: Transaction, tenant_id: str, name: str) -> EndUserErasure:
    """Count an end user's usage under `OTHERS`, also that of requests which are running or spooled."""
    await get_tenant_locked(tx, tenant_id)
    await tx.update(usage_records, *_of(tenant_id, name), end_user=OTHERS)
    theirs = {"tenant_id": tenant_id, "kind": "end_user", "name": name}
    usage = attributed_usage.delete().where(*matching(attributed_usage, **theirs)).returning(attributed_usage)
    rows = (await tx.connection.execute(usage)).mappings()
    rollups = [AttributedRollup(**{**row, "name": OTHERS}) for row in rows]
    await service.add_attributed_usage(tx, rollups)

    months = select(name_counts.c.month).where(*matching(name_counts, tenant_id=tenant_id, kind="end_user"))
    in_any_month = *matching(attributed_spending, **theirs), attributed_spending.c.month.in_(months)
    spending = attributed_spending.delete().where(*in_any_month).returning(attributed_spending)
    totals = await tx.connection.execute(spending)
    moved = {NameTotal(tenant_id, "end_user", row.month, OTHERS): row.spent for row in totals}
    await service.add_attributed_spending(tx, moved)

    digest = service.digest_of(tenant_id, name)
    await tx.add_new(erased_end_users, tenant_id=tenant_id, erased_at=tx.now, digest=digest)
    await mark_tenant_changed(tx, tenant_id)  # a statement that waits for the lock cannot see that row
    requests = sum(one.quantity for one in rollups if one.meter == REQUEST_METER)
    await audit(tx, "end_user.erase", tenant_id, tenant_id, _Erased(requests))
    return EndUserErasure(tenant_id, tx.now, requests)


async def clear_records(database: Database, tenant_id: str, erased_at: datetime) -> int:
    """Take end users and tags off a tenant's records up to its erasure, and return how many had any."""
    theirs = _records.tenant_id == tenant_id, _records.created_at <= erased_at
    count = 0
    # All are read, since one search for the next that has a name could take longer than a statement may.
    async for batch in database.batches(usage_records, _Names, *theirs, size=RECORDS_AT_ONCE):
        if ids := [one.id for one in batch if one.end_user or one.tags]:
            async with throttled_write(database) as tx:
                count += await tx.update(usage_records, _records.id.in_(ids), end_user=None, tags=UNSET)
    return count


async def sum_up_again(tx: Transaction, tenant_id: str, erased_at: datetime) -> None:
    """Make a tenant's sums by name those of its requests since its erasure, which may have run meanwhile."""
    await lock_tenants(tx, [tenant_id])
    for table in SUMS_BY_NAME:
        await tx.delete(table, table.c.tenant_id == tenant_id)
    erased = erased_end_users.c
    await tx.delete(erased_end_users, erased.tenant_id == tenant_id, erased.erased_at <= erased_at)
    since = _records.tenant_id == tenant_id, *admitted_between(erased_at, None), _IS_ATTRIBUTED
    calendar = await get_calendar(tx)
    records = await service.with_kept_names(tx, await tx.all(usage_records, UsageRecord, *since), calendar)
    await service.post_by_name(tx, records, records, calendar)


async def forget_erasures(tx: Transaction, horizon: datetime) -> None:
    """No record from before the pruning's horizon is replayed, so nothing can bring those names back."""
    await tx.delete(erased_end_users, erased_end_users.c.erased_at < horizon)


def _of(tenant_id: str, name: str) -> list[ColumnElement[bool]]:
    return matching(usage_records, tenant_id=tenant_id, end_user=name)
