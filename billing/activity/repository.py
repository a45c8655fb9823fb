"""The tables of activity and refusals, and their queries."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import BigInteger, Column, Index, Table, Text, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.activity.schemas import ActivityCounts, ActivityRollup, Refusal
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.columns import StructColumn, TimeColumn, metadata, table_of
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.metering.filters import Span

# In both tables a row has one writer, which replaces it whole. So workers never wait for one another,
# and a write whose outcome is unknown can be made again.
activity = Table(
    "activity",
    metadata,
    Column("start", TimeColumn, primary_key=True),
    Column("worker_id", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("counts", StructColumn(ActivityCounts), nullable=False),
)

refusals = table_of(
    "refusals",
    Refusal,
    Column("count", BigInteger, nullable=False),
    Index(None, "tenant_id", "id"),  # a page of one tenant's
)


REFUSALS_KEPT_FOR = timedelta(days=30)


async def save_activity(
    tx: Transaction, rollups: Sequence[ActivityRollup], refused: Sequence[Refusal]
) -> None:
    await tx.put(activity, *rollups)
    await tx.put(refusals, *refused)


async def rollups_between(tx: Transaction, start: datetime, end: datetime) -> list[ActivityRollup]:
    query = select(activity).where(activity.c.start >= start, activity.c.start < end)
    return [ActivityRollup(**row) for row in (await tx.connection.execute(query)).mappings()]


async def list_refusals(
    tx: Transaction,
    page: PageRequest,
    *,
    tenant_id: str | None = None,
    span: Span = (None, None),
    code: str | None = None,
) -> Page[Refusal]:
    (start, end), where = span, [*await of_tenant(tx, refusals, tenant_id), *matching(refusals, code=code)]
    where += [refusals.c.created_at >= start] if start else []
    where += [refusals.c.created_at < end] if end else []
    return await tx.page(refusals, Refusal, page, *where)


async def delete_old_refusals(tx: Transaction) -> None:
    await tx.delete(refusals, refusals.c.id < ids_from("ref", tx.now - REFUSALS_KEPT_FOR))
