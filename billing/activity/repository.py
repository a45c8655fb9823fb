from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import select

from billing.accounts.repository import of_tenant
from billing.activity.schemas import Quarter, Refusal
from billing.activity.tables import activity, refusals
from billing.ids import ids_from
from billing.store.transaction import Page, PageRequest, Transaction, replace_existing, values_of

REFUSALS_KEPT_FOR = timedelta(days=30)


async def save_activity(tx: Transaction, quarters: Sequence[Quarter], refused: Sequence[Refusal]) -> None:
    for table, rows in ((activity, quarters), (refusals, refused)):
        if rows:
            await tx.connection.execute(tx.upsert(table, replace_existing), list(map(values_of, rows)))


async def quarters_between(tx: Transaction, start: datetime, end: datetime) -> list[Quarter]:
    query = select(activity).where(activity.c.start >= start, activity.c.start < end)
    return [Quarter(**row) for row in (await tx.connection.execute(query)).mappings()]


async def list_refusals(tx: Transaction, page: PageRequest, *, tenant_id: str | None = None) -> Page[Refusal]:
    return await tx.page(refusals, Refusal, page, *await of_tenant(tx, refusals, tenant_id))


async def delete_old_refusals(tx: Transaction) -> None:
    is_old = refusals.c.id < ids_from("ref", tx.now - REFUSALS_KEPT_FOR)
    await tx.connection.execute(refusals.delete().where(is_old))
