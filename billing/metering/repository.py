from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import BigInteger, RowMapping, func, select

from billing.accounts.repository import of_tenant
from billing.metering.rollups import RollupKey
from billing.metering.schemas import Dimension, UsageRecord
from billing.metering.tables import usage_records, usage_rollups
from billing.store.transaction import Page, PageRequest, Transaction, values_of


async def add_new_records(
    tx: Transaction, records: Sequence[UsageRecord], epochs: Mapping[str, int]
) -> list[UsageRecord]:
    """Returns the records that were not there already."""
    statement = tx.insert(usage_records).on_conflict_do_nothing().returning(usage_records.c.id)
    by_id = {record.id: record for record in records}
    rows = [values_of(record) | {"billing_epoch": epochs[record.tenant_id]} for record in by_id.values()]
    return [by_id[added] for added in await tx.connection.scalars(statement, rows)]


async def add_to_rollups(tx: Transaction, quantities: Mapping[RollupKey, int]) -> None:
    insert = tx.insert(usage_rollups)
    statement = insert.on_conflict_do_update(
        index_elements=RollupKey._fields,
        set_={"quantity": usage_rollups.c.quantity + insert.excluded.quantity},
    )
    rows = [key._asdict() | {"quantity": quantity} for key, quantity in quantities.items()]
    await tx.connection.execute(statement, rows)


async def get_record(tx: Transaction, record_id: str) -> UsageRecord:
    return await tx.get(usage_records, UsageRecord, record_id)


async def list_records(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[UsageRecord]:
    return await tx.page(usage_records, UsageRecord, page, *await of_tenant(tx, usage_records, tenant_id))


async def sum_rollups(
    tx: Transaction,
    *,
    tenant_id: str | None,
    start: datetime | None,
    end: datetime | None,
    dimensions: Sequence[Dimension],
) -> Sequence[RowMapping]:
    """`quantity` by `start`, `price_id`, `meter`, `ttl` and the dimensions."""
    columns = usage_rollups.c
    groups = [columns[name] for name in ("start", "price_id", "meter", "ttl", *dimensions)]
    query = (
        select(*groups, func.sum(columns.quantity).cast(BigInteger).label("quantity"))
        .where(*await of_tenant(tx, usage_rollups, tenant_id))
        .group_by(*groups)
    )
    if start:
        query = query.where(columns.start >= start)
    if end:
        query = query.where(columns.start < end)
    return (await tx.connection.execute(query)).mappings().all()
