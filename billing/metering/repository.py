from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Executable, Table, exc, func, literal, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.core.errors import InvalidInputError, NotFoundError, StoreError
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.transaction import (
    Insert,
    PageRequest,
    Transaction,
    matching,
    skip_existing,
    values_of,
)
from saltgate.billing.metering.filters import ALL_RECORDS, RecordFilter, Span
from saltgate.billing.metering.partitions import reserving
from saltgate.billing.metering.partitions.catalog import end_of_dropped
from saltgate.billing.metering.partitions.locks import hold_partitions
from saltgate.billing.metering.record_times import admitted_between
from saltgate.billing.metering.rollups import REQUEST_METER, Rollup
from saltgate.billing.metering.schemas import (
    RecordPage,
    TenantRecordPage,
    UsageRecord,
)
from saltgate.billing.metering.tables import pruned_usage, pruning, usage_records, usage_rollups

IS_PRICED = usage_rollups.c.meter != REQUEST_METER
LONGEST_WAIT = timedelta(minutes=10)  # from a request's arrival to its admission

_IDS_IN_A_QUERY = 1000
_BATCH = 500


async def add_new_records(tx: Transaction, records_and_epochs: Iterable[tuple[UsageRecord, int]]) -> set[str]:
    """Insert the records that are not there already, and return their ids."""
    rows = [values_of(record) | {"billing_epoch": epoch} for record, epoch in records_and_epochs]
    try:
        return set(await tx.connection.scalars(tx.upsert(usage_records, skip_existing), rows))
    except exc.IntegrityError as error:
        if reserving.CONSTRAINT in str(error.orig).partition("\n")[0]:  # the spool keeps them meanwhile
            raise StoreError("a record waits for its partition") from None
        raise


async def add_rollups(tx: Transaction, table: Table, rollups: Iterable[Rollup]) -> None:
    await tx.connection.execute(tx.upsert(table, _add_up), list(map(values_of, rollups)))


def _add_up(insert: Insert) -> Executable:
    quantity = insert.table.c.quantity + insert.excluded.quantity
    return insert.on_conflict_do_update(index_elements=insert.table.primary_key, set_={"quantity": quantity})


async def get_record(tx: Transaction, record_id: str, *, tenant_id: str | None = None) -> UsageRecord:
    theirs = matching(usage_records, tenant_id=tenant_id)
    try:
        return await tx.get(usage_records, UsageRecord, record_id, *theirs)
    except NotFoundError as error:
        if (horizon := await pruning_horizon(tx)) and record_id < ids_from("req", horizon):
            raise NotFoundError(f"{error} {pruned_before(horizon)}") from None
        raise


async def has_any_usage(tx: Transaction, tenant_id: str | None) -> bool:
    query = select(usage_rollups.c.start).where(*matching(usage_rollups, tenant_id=tenant_id))
    return await tx.connection.scalar(query.limit(1)) is not None


async def has_served(tx: Transaction, model: str, member: str) -> bool:
    query = select(usage_rollups.c.start).where(*matching(usage_rollups, model=model, member=member))
    return await tx.connection.scalar(query.limit(1)) is not None


async def records_finished_since(
    tx: Transaction, moment: datetime, tenant_ids: Sequence[str]
) -> list[UsageRecord]:
    """Tenants' records that ended since `moment`, but for any that had run for over ten minutes by then."""
    columns = usage_records.c
    recent = columns.id >= ids_from("req", moment - timedelta(minutes=10)), columns.finished_at >= moment
    records: list[UsageRecord] = []
    for start in range(0, len(tenant_ids), _IDS_IN_A_QUERY):
        theirs = columns.tenant_id.in_(tenant_ids[start : start + _IDS_IN_A_QUERY])
        records += await tx.all(usage_records, UsageRecord, theirs, *recent)
    return records


async def records_created_between(
    tx: Transaction, tenant_id: str, start: datetime, end: datetime
) -> AsyncIterator[list[UsageRecord]]:
    """Yield a tenant's records in batches. Their ids date from arrival, a while before admission."""
    columns, before = usage_records.c, ids_from("req", end)
    where = [columns.tenant_id == tenant_id, columns.id >= ids_from("req", start - LONGEST_WAIT)]
    where += columns.created_at >= start, columns.created_at < end
    while batch := await tx.all(usage_records, UsageRecord, *where, columns.id < before, limit=_BATCH):
        yield batch
        before = batch[-1].id


async def list_records(
    tx: Transaction,
    page: PageRequest,
    tenant_id: str | None = None,
    span: Span = (None, None),
    wanted: RecordFilter = ALL_RECORDS,
) -> RecordPage:
    theirs = await of_tenant(tx, usage_records, tenant_id)
    found = await tx.page(
        usage_records, UsageRecord, page, *theirs, *admitted_between(*span), *wanted.conditions()
    )
    return RecordPage(found.data, found.next_cursor, await pruning_horizon(tx))


async def list_tenant_records(
    tx: Transaction, page: PageRequest, tenant_id: str, span: Span, wanted: RecordFilter
) -> TenantRecordPage:
    found = await list_records(tx, page, tenant_id, span, wanted)
    return TenantRecordPage([one.for_tenant() for one in found.data], found.next_cursor, found.pruned_before)


async def rollups_between(
    tx: Transaction, tenant_id: str | None, start: datetime | None, end: datetime | None
) -> list[ColumnElement[bool]]:
    """The conditions for a tenant's rollups in a half-open range. `None` is no bound, or all tenants."""
    return [*await of_tenant(tx, usage_rollups, tenant_id), *starting(usage_rollups, start, end)]


def starting(table: Table, start: datetime | None, end: datetime | None) -> list[ColumnElement[bool]]:
    return ([table.c.start >= start] if start else []) + ([table.c.start < end] if end else [])


async def sum_rollups(
    tx: Transaction,
    *where: ColumnElement[bool],
    by: Sequence[str] = (),
    as_one: datetime | None = None,
    table: Table = usage_rollups,
) -> Sequence[Sequence[Any]]:
    """Rows of `start`, `price_id`, `tier`, `meter`, `ttl`, the summed `quantity` and the columns of `by`.

    With `as_one`, all quarters of an hour are summed too, and that is each row's `start`.
    """
    columns = table.c
    line, groups = columns["price_id", "tier", "meter", "ttl"], [columns[name] for name in by]
    start = literal(as_one, columns.start.type) if as_one else columns.start
    query = select(start, *line, func.sum(columns.quantity).cast(BigInteger).label("quantity"), *groups)
    query = query.where(*where).group_by(*([] if as_one else [start]), *line, *groups)
    return (await tx.connection.execute(query)).all()


async def pruning_horizon(tx: Transaction) -> datetime | None:
    """The time of admission before which records may have been deleted, if any have."""
    horizon: datetime | None = await tx.connection.scalar(select(pruning.c.horizon))
    return horizon


async def horizon_if_pruned(
    tx: Transaction, tenant_id: str | None, start: datetime | None, end: datetime | None
) -> datetime | None:
    """From when the transaction sees all records, if the range has lost any."""
    await hold_partitions(tx)
    if tx.is_postgresql and (dropped := await end_of_dropped(tx)):
        whole_from = dropped + QUARTER_HOUR  # it also had some that were admitted up to `LONGEST_WAIT` later
        if start is None or start < whole_from:
            return max(whole_from, await pruning_horizon(tx) or whole_from)
    query = select(1).select_from(pruned_usage).where(*matching(pruned_usage, tenant_id=tenant_id))
    if start:
        query = query.where(pruned_usage.c.start >= round_down(start))
    if end:
        query = query.where(pruned_usage.c.start < end)
    return await pruning_horizon(tx) if await tx.connection.scalar(query.limit(1)) else None


async def refuse_if_pruned(
    tx: Transaction,
    tenant_id: str | None,
    start: datetime | None,
    end: datetime | None,
    *,
    param: str,
    instead: str,
) -> None:
    """Raise if the range has lost records. Call it after reading them, to see a pruning meanwhile too."""
    if horizon := await horizon_if_pruned(tx, tenant_id, start, end):
        raise InvalidInputError(
            f"{pruned_before(horizon)} Set '{param}' to that or later, or {instead}.", param=param
        )


def pruned_before(horizon: datetime) -> str:
    return f"Records of requests from before {horizon:%Y-%m-%dT%H:%M:%SZ} have been deleted."
