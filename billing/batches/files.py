"""Content goes in and out a part at a time, so that a large file holds up no other transaction."""

from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Literal

from msgspec.structs import replace
from sqlalchemy import ColumnElement, func, select

from billing.accounts.repository import lock_tenants
from billing.batches.schemas import File
from billing.batches.tables import batch_lines, batches, file_parts, files
from billing.errors import ConflictError, NotFoundError
from billing.ids import new_id
from billing.store.database import Database
from billing.store.transaction import Transaction, matching

MOST_STORED_BYTES = 2 * 10**9  # of one tenant's uploads

_UPLOAD_TIME = timedelta(hours=1)
_LINES_AT_ONCE = 100
_PARTS_AT_ONCE = 8


async def store_upload(
    database: Database, tenant_id: str, filename: str, parts: AsyncIterator[bytes], kept_for: timedelta
) -> File:
    async with database.write() as tx:
        file = File(new_id("file", tx.now), tenant_id, "batch", filename, None, tx.now, tx.now + _UPLOAD_TIME)
        await tx.add(files, file)
    size = number = 0
    async for part in parts:
        async with database.write() as tx:
            await _refuse_if_erased(tx, file)
            await tx.connection.execute(
                file_parts.insert().values(file_id=file.id, number=number, content=part)
            )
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
        raise ConflictError(
            f"A tenant may keep {MOST_STORED_BYTES // 10**9} GB of uploads; delete some files first.",
            param="file",
        )


async def get_file(tx: Transaction, tenant_id: str, file_id: str) -> File:
    return await tx.get(files, File, file_id, *_live(tx, tenant_id))


async def list_files(
    tx: Transaction,
    tenant_id: str,
    purpose: str | None,
    order: Literal["asc", "desc"],
    after: str | None,
    limit: int,
) -> list[File]:
    key, where = files.c.id, [*_live(tx, tenant_id), *matching(files, purpose=purpose)]
    if after:
        where.append(key > after if order == "asc" else key < after)
    query = select(files).where(*where).order_by(key if order == "asc" else key.desc()).limit(limit)
    return [File(**row) for row in (await tx.connection.execute(query)).mappings()]


async def delete_file(tx: Transaction, tenant_id: str, file_id: str) -> None:
    """It is gone for the tenant at once, and its content with the next sweep."""
    await tx.save(files, replace(await get_file(tx, tenant_id, file_id), expires_at=tx.now))


async def content_of(database: Database, file_id: str) -> AsyncIterator[bytes]:
    """Raises `NotFoundError` if it is swept away meanwhile."""
    async with database.read() as tx:
        file = await tx.get(files, File, file_id)
    table, own = (batch_lines, _results_of(file)) if file.batch_id else (file_parts, _parts_of(file))
    last, size = -1, 0
    while size < (file.size or 0):
        query = (
            select(table.c.number, table.c.content)
            .where(*own, table.c.number > last)
            .order_by(table.c.number)
        )
        async with database.read() as tx:
            rows = (await tx.connection.execute(query.limit(_LINES_AT_ONCE if file.batch_id else 1))).all()
        if not rows:
            raise NotFoundError(f"The file {file.id!r} was deleted while it was being read.")
        yield (content := b"".join(row.content for row in rows))
        last, size = rows[-1].number, size + len(content)


async def delete_some_files(tx: Transaction) -> bool:
    """Of those that have expired, and that no batch has yet to read. Whether there may be more."""
    unread = select(batches.c.input_file_id).where(
        batches.c.taken_until.is_not(None), batches.c.status == "validating"
    )
    if not (
        due := await tx.all(files, File, files.c.expires_at <= tx.now, files.c.id.not_in(unread), limit=1)
    ):
        return False
    [file] = due
    table, own, count = (
        (batch_lines, _results_of(file), 10 * _LINES_AT_ONCE)
        if file.batch_id
        else (file_parts, _parts_of(file), _PARTS_AT_ONCE)
    )
    some = select(table.c.number).where(*own).limit(count)
    if (await tx.connection.execute(table.delete().where(*own, table.c.number.in_(some)))).rowcount < count:
        await tx.connection.execute(files.delete().where(files.c.id == file.id))
    return True


async def _refuse_if_erased(tx: Transaction, upload: File) -> None:
    query = select(files.c.id).where(files.c.id == upload.id, files.c.expires_at == upload.expires_at)
    if await tx.connection.scalar(query.with_for_update(key_share=True)) is None:
        raise ConflictError("The tenant's files were erased during this upload; send it again.", param="file")


def _live(tx: Transaction, tenant_id: str) -> list[ColumnElement[bool]]:
    return [files.c.tenant_id == tenant_id, files.c.size.is_not(None), files.c.expires_at > tx.now]


def _parts_of(file: File) -> list[ColumnElement[bool]]:
    return [file_parts.c.file_id == file.id]


def _results_of(file: File) -> list[ColumnElement[bool]]:
    return [batch_lines.c.batch_id == file.batch_id, batch_lines.c.failed == file.has_failures]
