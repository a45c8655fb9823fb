"""A batch's status, and which worker has claimed it. Receipts, not claims, keep a line from a second bill."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from msgspec.structs import replace
from sqlalchemy import func, select

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.content.batches.files import check_room_in_all, get_file
from saltgate.billing.content.batches.schemas import BatchStatus, BatchTotals, StoredBatch, StoredFile
from saltgate.billing.content.batches.tables import IS_OPEN, batches, files
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction

COMPLETION_WINDOW = timedelta(hours=24)
CLAIM_DURATION = timedelta(seconds=10)
MOST_OPEN_BATCHES = 100  # of one tenant
ENDED: tuple[BatchStatus, ...] = ("failed", "completed", "expired", "cancelled")

_columns = batches.c


async def create_batch(
    tx: Transaction, caller: Caller, file_id: str, endpoint: str, labels: dict[str, str], output_seconds: int
) -> StoredBatch:
    await lock_tenants(tx, [tenant_id := caller.tenant.id])
    if (file := await get_file(tx, tenant_id, file_id)).purpose != "batch":
        raise InvalidInputError.of("input_file_id", "is a batch's result, not an upload.")
    still_open = select(func.count()).where(_columns.tenant_id == tenant_id, IS_OPEN)
    if await tx.scalar_one(still_open) >= MOST_OPEN_BATCHES:
        raise ConflictError(
            f"A tenant may have {MOST_OPEN_BATCHES} open batches; wait for one, or cancel it."
        )
    await check_room_in_all(tx, tenant_id, file.size or 0)
    batch = StoredBatch(
        id=new_id("batch", tx.now),
        tenant_id=tenant_id,
        key_id=caller.key.id,
        endpoint=endpoint,
        input_file_id=file_id,
        labels=labels,
        output_seconds=output_seconds,
        totals=BatchTotals(stored_bytes=file.size or 0),
        created_at=tx.now,
        expires_at=tx.now + COMPLETION_WINDOW,
    )
    await tx.add(batches, batch, taken_until=tx.now)
    return batch


async def get_batch(tx: Transaction, tenant_id: str, batch_id: str) -> StoredBatch:
    return await tx.get(batches, StoredBatch, batch_id, _columns.tenant_id == tenant_id)


async def list_batches(tx: Transaction, tenant_id: str, page: PageRequest) -> Page[StoredBatch]:
    return await tx.page(batches, StoredBatch, page, _columns.tenant_id == tenant_id)


async def locked_batch(tx: Transaction, batch_id: str) -> StoredBatch:
    query = select(_columns.id).where(_columns.id == batch_id)
    await tx.connection.execute(query.with_for_update(key_share=True))
    return await tx.get(batches, StoredBatch, batch_id)


async def cancel_batch(tx: Transaction, tenant_id: str, batch_id: str) -> StoredBatch:
    await get_batch(tx, tenant_id, batch_id)
    batch = await change_status(tx, batch_id, ("validating", "in_progress"), "cancelling")
    if batch.status not in ("cancelling", "cancelled"):
        raise ConflictError(f"This batch is {batch.status}, so it cannot be cancelled.")
    return batch


async def change_status(
    tx: Transaction, batch_id: str, since: tuple[BatchStatus, ...], to: BatchStatus, **more: Any
) -> StoredBatch:
    """Move the batch `to` a status if it is in one of `since`, and return it as it is then."""
    if (batch := await locked_batch(tx, batch_id)).status in since:
        batch = replace(batch, status=to, times=batch.times | {to: tx.now}, **more)
        await tx.save(batches, batch, **({"taken_until": None} if to in ENDED else {}))
    return batch


async def end_batch(tx: Transaction, batch_id: str, sizes: Mapping[bool, int]) -> StoredBatch:
    """Make the result files, of these `sizes`, for a batch whose lines all have results, and end it."""
    if (batch := await locked_batch(tx, batch_id)).status in ENDED:
        return batch
    made: dict[str, str] = {}
    for failed, size in sizes.items():
        kind, expires_at = "error" if failed else "output", tx.now + timedelta(seconds=batch.output_seconds)
        made[f"{kind}_file_id"] = file_id = new_id("file", tx.now)
        name = f"{batch.id}_{kind}.jsonl"
        file = StoredFile(file_id, batch.tenant_id, "batch_output", name, size, tx.now, expires_at)
        await tx.add(files, replace(file, batch_id=batch.id, has_failures=failed))
    status: BatchStatus = (
        "cancelled" if batch.status == "cancelling" else "expired" if batch.totals.not_run else "completed"
    )
    return await change_status(tx, batch_id, (batch.status,), status, **made)


async def unclaimed_batches(tx: Transaction) -> list[tuple[str, str, BatchStatus]]:
    """The id, tenant and status of each batch that needs a worker, by its tenant's wait and then by age."""
    waits_since = func.max(_columns.taken_until).over(partition_by=(_columns.tenant_id, _columns.status))
    query = select(_columns.id, _columns.tenant_id, _columns.status).where(_columns.taken_until <= tx.now)
    rows = await tx.connection.execute(query.order_by(waits_since, _columns.id))
    return [(row.id, row.tenant_id, row.status) for row in rows]


async def claim_batch(
    tx: Transaction, batch_id: str, worker_id: str, *, keep: bool = True
) -> StoredBatch | None:
    """Take or extend the claim, or without `keep` end it. `None` if the batch has ended or is another's."""
    is_own = IS_OPEN & (_columns.worker_id == worker_id)
    is_free = _columns.id == batch_id, is_own | (_columns.taken_until <= tx.now)
    if await tx.update(batches, *is_free, worker_id=worker_id, taken_until=tx.now + CLAIM_DURATION * keep):
        return await tx.get(batches, StoredBatch, batch_id)
    return None
