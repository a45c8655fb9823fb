"""Stored files. Content goes in and out a part at a time, so that a large file holds up no transaction."""

from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Literal

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Table, func, select

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.content.batches.schemas import StoredFile
from saltgate.billing.content.batches.tables import IS_OPEN, batch_lines, batches, file_parts, files
from saltgate.billing.core.errors import ConflictError, NotFoundError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction, matching

MOST_STORED_BYTES = 2 * 10**9  # of one tenant's uploads
MOST_BYTES_IN_ALL = 10 * 10**9  # with its results, its open batches, and what is deleted but not yet swept
LIMIT_IN_ALL = (
    f"A tenant's uploads, open batches and results may take {MOST_BYTES_IN_ALL // 10**9} GB in all."
)

_UPLOAD_TIME = timedelta(hours=1)
_LINES_AT_ONCE = 100
_PARTS_AT_ONCE = 8


async def store_upload(
    database: Database, tenant_id: str, filename: str, parts: AsyncIterator[bytes], kept_for: timedelta
) -> StoredFile:
    async with database.write() as tx:
        deadline = tx.now + _UPLOAD_TIME
        file = StoredFile(new_id("file", tx.now), tenant_id, "batch", filename, None, tx.now, deadline)
        await tx.add(files, file)
    size = number = 0
    async for part in parts:
        async with database.write() as tx:
            await _refuse_if_erased(tx, file)
            insert = file_parts.insert().values(file_id=file.id, number=number, content=part)
            await tx.connection.execute(insert)
        size, number = size + len(part), number + 1
    async with database.write() as tx:
        await check_room(tx, tenant_id, size)
        await _refuse_if_erased(tx, file)
        await tx.save(files, file := replace(file, size=size, expires_at=file.created_at + kept_for))
    return file


async def check_room(tx: Transaction, tenant_id: str, size: int) -> None:
    await lock_tenants(tx, [tenant_id])
    query = select(func.sum(files.c.size)).where(*_live(tx, tenant_id), files.c.purpose == "batch")
    if (await tx.connection.scalar(query) or 0) + size > MOST_STORED_BYTES:
        message = f"A tenant may keep {MOST_STORED_BYTES // 10**9} GB of uploads; delete some files first."
        raise ConflictError(message, param="file")
    await check_room_in_all(tx, tenant_id, size)


async def check_room_in_all(tx: Transaction, tenant_id: str, size: int) -> None:
    """Refuse `size` more bytes if the locked tenant has no room for them."""
    if size > await room_in_all(tx, tenant_id):
        raise ConflictError(
            f"{LIMIT_IN_ALL} Wait for a batch, or delete some files, whose room comes back within minutes."
        )


async def room_in_all(tx: Transaction, tenant_id: str) -> int:
    """The bytes that are left beside a tenant's files, and its open batches' inputs and results so far."""
    stored = await tx.connection.scalar(select(func.sum(files.c.size)).where(files.c.tenant_id == tenant_id))
    of_open = await tx.connection.scalars(
        select(batches.c.totals).where(batches.c.tenant_id == tenant_id, IS_OPEN)
    )
    return MOST_BYTES_IN_ALL - int((stored or 0) + sum(totals.stored_bytes for totals in of_open))


async def get_file(tx: Transaction, tenant_id: str, file_id: str) -> StoredFile:
    return await tx.get(files, StoredFile, file_id, *_live(tx, tenant_id))


async def list_files(
    tx: Transaction,
    tenant_id: str,
    purpose: str | None,
    order: Literal["asc", "desc"],
    after: str | None,
    limit: int,
) -> list[StoredFile]:
    key, where = files.c.id, [*_live(tx, tenant_id), *matching(files, purpose=purpose)]
    if after:
        where.append(key > after if order == "asc" else key < after)
    query = select(files).where(*where).order_by(key if order == "asc" else key.desc()).limit(limit)
    return [StoredFile(**row) for row in (await tx.connection.execute(query)).mappings()]


async def delete_file(tx: Transaction, tenant_id: str, file_id: str) -> None:
    """Hide the file from the tenant at once. Its content goes with the next sweep."""
    await tx.save(files, replace(await get_file(tx, tenant_id, file_id), expires_at=tx.now))


async def content_of(database: Database, file_id: str) -> AsyncIterator[bytes]:
    """Stream a file's content. Raises `NotFoundError` if it is deleted meanwhile."""
    async with database.read() as tx:
        file = await tx.get(files, StoredFile, file_id)
    table, own = _content_rows(file)
    last, size = -1, 0
    while size < (file.size or 0):
        query = select(*table.c["number", "content"]).where(*own, table.c.number > last).order_by("number")
        async with database.read() as tx:
            rows = (await tx.connection.execute(query.limit(_LINES_AT_ONCE if file.batch_id else 1))).all()
        if not rows:
            raise NotFoundError(f"The file {file.id!r} was deleted while it was being read.")
        yield (content := b"".join(row.content for row in rows))
        last, size = rows[-1].number, size + len(content)


async def delete_some_files(tx: Transaction) -> bool:
    """Delete part of an expired file that no batch has yet to read. Return whether there may be more."""
    unread = select(batches.c.input_file_id).where(IS_OPEN, batches.c.status == "validating")
    is_due = files.c.expires_at <= tx.now, files.c.id.not_in(unread)
    for file in await tx.all(files, StoredFile, *is_due, limit=1):
        table, own = _content_rows(file)
        at_once = 10 * _LINES_AT_ONCE if file.batch_id else _PARTS_AT_ONCE
        if not await tx.delete_some(table.c.number, at_once, *own):
            await tx.delete(files, files.c.id == file.id)
        return True
    return False


async def _refuse_if_erased(tx: Transaction, upload: StoredFile) -> None:
    query = select(files.c.id).where(files.c.id == upload.id, files.c.expires_at == upload.expires_at)
    if await tx.connection.scalar(query.with_for_update(key_share=True)) is None:
        raise ConflictError("The tenant's files were erased during this upload; send it again.", param="file")


def _live(tx: Transaction, tenant_id: str) -> list[ColumnElement[bool]]:
    return [files.c.tenant_id == tenant_id, files.c.size.is_not(None), files.c.expires_at > tx.now]


def _content_rows(file: StoredFile) -> tuple[Table, list[ColumnElement[bool]]]:
    """The table that has the file's content, and the conditions for its rows there."""
    if file.batch_id:
        return batch_lines, matching(batch_lines, batch_id=file.batch_id, failed=file.has_failures)
    return file_parts, matching(file_parts, file_id=file.id)
