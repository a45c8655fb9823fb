"""Erases what a tenant has stored, and keeps its bills. Small transactions keep others' usage flowing."""

from datetime import datetime

from msgspec import Struct, defstruct
from msgspec.structs import astuple
from sqlalchemy import Column, ColumnElement, Table, select, tuple_

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.activity.repository import refusals
from saltgate.billing.caching.repository import end_cache
from saltgate.billing.caching.tables import cache_uses
from saltgate.billing.content.batches.tables import IS_OPEN, batch_lines, batches, file_parts, files
from saltgate.billing.content.erased import wait_for_writers
from saltgate.billing.content.responses import stored_responses
from saltgate.billing.content.transcripts.tables import transcripts
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.attribution import erasure as by_name
from saltgate.billing.metering.attribution.erasure import EndUserErasure
from saltgate.billing.metering.attribution.names import checked_end_user
from saltgate.billing.metering.end_user_budgets.repository import own_budgets
from saltgate.billing.metering.end_user_budgets.service import follow_erasure
from saltgate.billing.metering.tables import receipts
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.payments.automatic.service import erase_card

ROWS_AT_ONCE = 200

_FILE_PARTS_AT_ONCE = 8


class Erasure(Struct, frozen=True):
    """How many of each kind of thing an erasure deleted."""

    tenant_id: str
    erased_at: datetime
    transcripts: int
    responses: int
    files: int
    batches: int
    receipts: int
    prompt_hashes: int
    refusals: int
    attributions: int  # requests that lost their end user and tags


async def erase_tenant(database: Database, tenant_id: str, actor: str) -> Erasure:
    """Delete the tenant's cache and content. If this is cut off, doing it again deletes the rest."""
    async with database.write(actor) as tx:
        batch_ids, file_ids = await _begin(tx, tenant_id)
    erased_at = tx.now
    await wait_for_writers(database, tenant_id)

    async def delete_own(table: Table) -> int:
        return await _delete(database, table, table.c.tenant_id == tenant_id, ROWS_AT_ONCE)

    async def delete_with_parts(table: Table, ids: list[str], reference: Column[str], size: int) -> int:
        for row_id in ids:
            await _delete(database, reference.table, reference == row_id, size)
            async with database.write() as tx:
                await tx.delete(table, table.c.id == row_id)
        return len(ids)

    attributions = await by_name.clear_records(database, tenant_id, erased_at)
    for table in (*by_name.SUMS_BY_NAME, own_budgets):
        await _delete(database, table, table.c.tenant_id == tenant_id, by_name.RECORDS_AT_ONCE)
    async with database.write() as tx:
        await by_name.sum_up_again(tx, tenant_id, erased_at)
        await follow_erasure(tx, tenant_id)

    return Erasure(
        tenant_id,
        erased_at,
        transcripts=await delete_own(transcripts),
        responses=await delete_own(stored_responses),
        files=await delete_with_parts(files, file_ids, file_parts.c.file_id, _FILE_PARTS_AT_ONCE),
        batches=await delete_with_parts(batches, batch_ids, batch_lines.c.batch_id, ROWS_AT_ONCE),
        receipts=await delete_own(receipts),
        prompt_hashes=await delete_own(cache_uses),
        refusals=await delete_own(refusals),
        attributions=attributions,
    )


async def erase_end_user(database: Database, tenant_id: str, end_user: str, actor: str) -> EndUserErasure:
    """Take one end user's name off all usage. If this is cut off, doing it again does the rest."""
    name = checked_end_user(end_user)
    await by_name.rename_records(database, tenant_id, name)
    async with database.write(actor) as tx:
        erased = await by_name.move_to_others(tx, tenant_id, name)
        await follow_erasure(tx, tenant_id, name)
        return erased


async def _begin(tx: Transaction, tenant_id: str) -> tuple[list[str], list[str]]:
    """Stamp the tenant as erased, remove its card, end its batches and files, and return their ids."""
    await end_cache(tx, tenant_id)
    await tx.update(tenants, tenants.c.id == tenant_id, erased_at=tx.now)
    await erase_card(tx, tenant_id)
    # From here on no batch gets another line, and no file another part or a new batch.
    await tx.update(batches, batches.c.tenant_id == tenant_id, IS_OPEN, status="cancelled", taken_until=None)
    await tx.update(files, files.c.tenant_id == tenant_id, expires_at=tx.now)
    await audit(tx, "tenant.erase", tenant_id, tenant_id)
    batch_ids = await tx.connection.scalars(select(batches.c.id).where(batches.c.tenant_id == tenant_id))
    file_ids = await tx.connection.scalars(select(files.c.id).where(files.c.tenant_id == tenant_id))
    return list(batch_ids), list(file_ids)


async def _delete(database: Database, table: Table, condition: ColumnElement[bool], size: int) -> int:
    key, count = tuple_(*table.primary_key), 0
    key_only = defstruct("Key", [str(column.name) for column in table.primary_key])
    async for keys in database.batches(table, key_only, condition, size=size):
        async with throttled_write(database) as tx:
            count += await tx.delete(table, condition, key >= astuple(keys[0]), key <= astuple(keys[-1]))
    return count
