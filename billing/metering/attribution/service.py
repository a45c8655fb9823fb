"""Posts usage under its end users and tags. The caller has locked the tenants."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import UNSET, Struct
from msgspec.structs import replace
from sqlalchemy import Executable, select

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.columns import AddAmounts
from saltgate.billing.core.store.transaction import Insert, Transaction, matching, values_of
from saltgate.billing.metering.attribution.names import MOST_NAMES, OTHERS, Kind
from saltgate.billing.metering.attribution.rollups import (
    AttributedRollup,
    NameTotal,
    costs_by_name,
    roll_up_by_name,
)
from saltgate.billing.metering.attribution.tables import (
    attributed_spending,
    attributed_usage,
    erased_end_users,
    name_counts,
)
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.spending import EndUserTotal, Spending


def digest_of(tenant_id: str, end_user: str) -> bytes:
    return hashlib.sha256(f"{tenant_id} {end_user}".encode()).digest()


async def is_end_user_erased(tx: Transaction, tenant_id: str, end_user: str, since: datetime) -> bool:
    theirs = matching(erased_end_users, tenant_id=tenant_id, digest=digest_of(tenant_id, end_user))
    erased_at = erased_end_users.c.erased_at
    return (
        await tx.connection.scalar(select(erased_at).where(*theirs, erased_at >= since).limit(1)) is not None
    )


async def with_kept_names(
    tx: Transaction, records: Sequence[UsageRecord], calendar: Calendar
) -> list[UsageRecord]:
    """The records with `OTHERS` for each end user who was erased since, and each name that has no room."""
    if not records:
        return []
    columns, tenant_ids = erased_end_users.c, {record.tenant_id for record in records}
    since = columns.erased_at >= min(record.created_at for record in records)
    query = select(columns.digest, columns.erased_at).where(columns.tenant_id.in_(tenant_ids), since)
    erased = {row.digest: row.erased_at for row in await tx.connection.execute(query.order_by("erased_at"))}

    def unless_erased(record: UsageRecord) -> UsageRecord:
        erased_at = erased and record.end_user and erased.get(digest_of(record.tenant_id, record.end_user))
        return replace(record, end_user=OTHERS) if erased_at and record.created_at <= erased_at else record

    records = list(map(unless_erased, records))
    left_out = await _take_room(tx, costs_by_name(records, calendar))

    def within_bounds(record: UsageRecord) -> UsageRecord:
        month = calendar.month_of(record.created_at).name

        def kept(kind: Kind, name: str) -> str:
            return OTHERS if NameTotal(record.tenant_id, kind, month, name) in left_out else name

        tags = list(dict.fromkeys(kept("tag", tag) for tag in record.tags or ()))
        end_user = record.end_user and kept("end_user", record.end_user)
        return replace(record, end_user=end_user, tags=tags or UNSET)

    return list(map(within_bounds, records) if left_out else records)


async def _take_room(tx: Transaction, totals: Iterable[NameTotal]) -> set[NameTotal]:
    """Count the names that are new in their month, first come first. Returns those that do not fit."""
    by_month: dict[tuple[str, Kind, str], list[str]] = defaultdict(list)
    for total in totals:
        if total.name != OTHERS:
            by_month[total.tenant_id, total.kind, total.month].append(total.name)
    left_out: set[NameTotal] = set()
    for (tenant_id, kind, month), names in by_month.items():
        key, name = {"tenant_id": tenant_id, "kind": kind, "month": month}, attributed_spending.c.name
        query = select(name).where(*matching(attributed_spending, **key), name.in_(names))
        known = set(await tx.connection.scalars(query))
        if new := [one for one in names if one not in known]:
            counted = select(name_counts.c.names).where(*matching(name_counts, **key))
            room = max(MOST_NAMES[kind] - (count := await tx.connection.scalar(counted) or 0), 0)
            if room:
                await tx.put(
                    name_counts, _Count(tenant_id, kind, month, count + len(new[:room]), MOST_NAMES[kind])
                )
            left_out.update(NameTotal(tenant_id, kind, month, one) for one in new[room:])
    return left_out


class _Count(Struct):
    tenant_id: str
    kind: str
    month: str
    names: int
    most: int


async def post_by_name(
    tx: Transaction, records: Sequence[UsageRecord], new: Sequence[UsageRecord], calendar: Calendar
) -> Spending:
    """Add up those of the records that are `new`, and return the totals of the end users of them all."""
    await add_attributed_usage(tx, roll_up_by_name(new))
    costs = dict.fromkeys(costs_by_name(records, calendar), Amount()) | costs_by_name(new, calendar)
    return await add_attributed_spending(tx, costs)


async def add_attributed_usage(tx: Transaction, rollups: Sequence[AttributedRollup]) -> None:
    if rollups:
        await tx.connection.execute(tx.upsert(attributed_usage, _add_usage), list(map(values_of, rollups)))


async def add_attributed_spending(tx: Transaction, costs: dict[NameTotal, Amount]) -> Spending:
    """Add the costs to their totals, and return those of end users."""
    if not costs:
        return {}
    rows = [total._asdict() | {"spent": cost, "weight": float(cost.decimal)} for total, cost in costs.items()]
    return {
        EndUserTotal(row.tenant_id, row.month, row.name): row.spent
        for row in await tx.connection.execute(tx.upsert(attributed_spending, _add_spending), rows)
        if row.kind == "end_user" and row.name != OTHERS
    }


async def open_end_user(
    tx: Transaction, tenant_id: str, month: str, end_user: str, *, past_bound: bool = False
) -> Amount | None:
    """What the end user has spent in the month, in a total that all their usage then counts in.

    It is `None` if they are new and the month has no room for them, unless they may go `past_bound`.
    """
    total = NameTotal(tenant_id, "end_user", month, end_user)
    if await _take_room(tx, [total]) and not past_bound:
        return None
    return Amount.sum((await add_attributed_spending(tx, {total: Amount()})).values())


def _add_usage(insert: Insert) -> Executable:
    old, new = attributed_usage.c, insert.excluded
    sums = {"quantity": old.quantity + new.quantity, "cost": AddAmounts(old.cost, new.cost)}
    return insert.on_conflict_do_update(index_elements=attributed_usage.primary_key, set_=sums)


def _add_spending(insert: Insert) -> Executable:
    old, new = attributed_spending.c, insert.excluded
    sums = {"spent": AddAmounts(old.spent, new.spent), "weight": old.weight + new.weight}
    statement = insert.on_conflict_do_update(index_elements=attributed_spending.primary_key, set_=sums)
    return statement.returning(attributed_spending)
