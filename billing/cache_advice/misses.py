"""Counts a tenant's cache misses by reason.

They are read from the records, so no request pays for a counter. To stay quick, only the latest are read.
"""

from datetime import datetime, timedelta
from typing import get_args

from msgspec import Struct
from sqlalchemy import func, select

from saltgate.billing.accounts.repository import get_key, of_tenant
from saltgate.billing.cache_advice.report import usual_range
from saltgate.billing.caching.schemas import MissReason
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.ids import first_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.filters import MISS_REASON, RecordFilter
from saltgate.billing.metering.repository import LONGEST_WAIT, horizon_if_pruned
from saltgate.billing.metering.tables import usage_records

MOST_REQUESTS = 50_000

_SECOND = timedelta(seconds=1)
_records = usage_records.c


class MissCount(Struct, frozen=True):
    reason: MissReason
    requests: int


class MissReport(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """Why the `requests` from `counted_from` until `to` missed the cache, the commonest reason first.

    `counted_from` is later than `from` if the range has too many to read at once (`is_truncated`), or has
    lost the records from before `pruned_before`.
    """

    tenant_id: str
    start: datetime
    end: datetime
    counted_from: datetime
    is_truncated: bool
    pruned_before: datetime | None
    requests: int
    misses: int
    data: list[MissCount]


async def miss_report(
    tx: Transaction,
    tenant_id: str,
    start: datetime | None = None,
    end: datetime | None = None,
    *,
    key_id: str | None = None,
    model: str | None = None,
) -> MissReport:
    """Count the misses in a range. `tx` must be a snapshot, or a pruning meanwhile could go unnoticed."""
    usual_start, usual_end = usual_range(tx.now, start, end)
    start, end = start or usual_start, end or usual_end
    where = [*await of_tenant(tx, usage_records, tenant_id), _records.id < first_id("req", end)]
    if key_id:
        await get_key(tx, key_id, tenant_id=tenant_id)
    horizon = await horizon_if_pruned(tx, tenant_id, start, end)
    kept_from = min(max(start, horizon or start), end)

    latest = select(_records.id).where(*where, _records.id >= first_id("req", kept_from))
    left_out = latest.order_by(_records.id.desc()).offset(MOST_REQUESTS).limit(1).scalar_subquery()
    counted_from = kept_from
    if cut_at := await tx.connection.scalar(select(_records.created_at).where(_records.id == left_out)):
        # From the start of a second, which a link can name, and before `end`, so that each part has some.
        counted_from = max(kept_from, round_down(min(cut_at + _SECOND, end - _SECOND), _SECOND))

    where += _records.id >= first_id("req", counted_from - LONGEST_WAIT), _records.created_at >= counted_from
    where += _records.created_at < end, *RecordFilter(key_id=key_id, model=model).conditions()
    reasons = select(MISS_REASON.label("reason")).where(*where).subquery()
    by_reason = select(reasons.c.reason, func.count().label("requests")).group_by(reasons.c.reason)
    rows = await tx.connection.execute(by_reason)
    counts = {row.reason: row.requests for row in rows}
    data = [MissCount(reason, counts[reason]) for reason in get_args(MissReason) if reason in counts]
    return MissReport(
        tenant_id,
        start,
        end,
        counted_from,
        is_truncated=counted_from > kept_from,
        pruned_before=horizon,
        requests=sum(counts.values()),
        misses=sum(one.requests for one in data),
        data=sorted(data, key=lambda one: -one.requests),
    )
