from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import BigInteger, Executable, Table, func, literal, select

from billing.accounts.repository import of_tenant
from billing.errors import NotFoundError
from billing.ids import ids_from
from billing.metering.pruned import pruned_before, pruning_horizon
from billing.metering.rollups import RollupKey
from billing.metering.schemas import Dimension, RecordPage, Status, UsageRecord
from billing.metering.tables import usage_records, usage_rollups
from billing.store.transaction import (
    Insert,
    PageRequest,
    Transaction,
    matching,
    skip_existing,
    values_of,
)

_IDS_IN_A_QUERY = 1000
_BATCH = 500
_LONGEST_WAIT = timedelta(minutes=10)


async def add_new_records(tx: Transaction, records_and_epochs: Iterable[tuple[UsageRecord, int]]) -> set[str]:
    """Returns the ids of the records that were not there already."""
    rows = [values_of(record) | {"billing_epoch": epoch} for record, epoch in records_and_epochs]
    return set(await tx.connection.scalars(tx.upsert(usage_records, skip_existing), rows))


async def add_quantities(tx: Transaction, table: Table, quantities: Mapping[RollupKey, int]) -> None:
    rows = [key._asdict() | {"quantity": quantity} for key, quantity in quantities.items()]
    await tx.connection.execute(tx.upsert(table, _add_up), rows)


def _add_up(insert: Insert) -> Executable:
    quantity = insert.table.c.quantity + insert.excluded.quantity
    return insert.on_conflict_do_update(index_elements=RollupKey._fields, set_={"quantity": quantity})


async def get_record(tx: Transaction, record_id: str, *, tenant_id: str | None = None) -> UsageRecord:
    try:
        return await tx.get(
            usage_records, UsageRecord, record_id, *matching(usage_records, tenant_id=tenant_id)
        )
    except NotFoundError as error:
        if (horizon := await pruning_horizon(tx)) and record_id < ids_from("req", horizon):
            raise NotFoundError(f"{error} {pruned_before(horizon)}") from None
        raise


async def has_any_usage(tx: Transaction, tenant_id: str | None) -> bool:
    query = select(usage_rollups.c.start).where(*matching(usage_rollups, tenant_id=tenant_id))
    return await tx.connection.scalar(query.limit(1)) is not None


async def records_finished_since(
    tx: Transaction, moment: datetime, tenant_ids: Sequence[str]
) -> list[UsageRecord]:
    """It finds them by their ids, so it misses any that had run for over ten minutes by then."""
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
    """In batches. An id is made when a request arrives, which may be a while before it is admitted."""
    columns, before = usage_records.c, ids_from("req", end)
    theirs = columns.tenant_id == tenant_id, columns.id >= ids_from("req", start - _LONGEST_WAIT)
    during = columns.created_at >= start, columns.created_at < end
    while batch := await tx.all(
        usage_records, UsageRecord, *theirs, *during, columns.id < before, limit=_BATCH
    ):
        yield batch
        before = batch[-1].id


async def list_records(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None, status: Status | None = None
) -> RecordPage:
    theirs = await of_tenant(tx, usage_records, tenant_id)
    found = await tx.page(usage_records, UsageRecord, page, *theirs, *matching(usage_records, status=status))
    return RecordPage(found.data, found.next_cursor, await pruning_horizon(tx))


async def sum_rollups(
    tx: Transaction,
    *,
    tenant_id: str | None,
    start: datetime | None,
    end: datetime | None,
    dimensions: Sequence[Dimension | Literal["tier"]],
    by_quarter: bool = True,
) -> Sequence[Sequence[Any]]:
    """Rows of `start`, `price_id`, `meter`, `ttl`, the dimensions and the summed `quantity`.

    Unless they are `by_quarter`, each is for the whole range, and its `start` is that of the range.
    """
    columns = usage_rollups.c
    groups = [columns[name] for name in ("price_id", "meter", "ttl", *dimensions)]
    when = columns.start if by_quarter else literal(start, columns.start.type)
    query = (
        select(when, *groups, func.sum(columns.quantity).cast(BigInteger).label("quantity"))
        .where(*await of_tenant(tx, usage_rollups, tenant_id))
        .group_by(*([when] if by_quarter else []), *groups)
    )
    if start:
        query = query.where(columns.start >= start)
    if end:
        query = query.where(columns.start < end)
    return (await tx.connection.execute(query)).all()
