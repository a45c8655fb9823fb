"""A batch's statuses, and which worker has it. It is receipts that see that a line is billed once."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from msgspec.structs import replace
from sqlalchemy import func, select

from billing.accounts.repository import lock_tenants
from billing.accounts.schemas import Caller
from billing.batches.files import get_file
from billing.batches.schemas import Batch, File, Status
from billing.batches.tables import batches, files
from billing.errors import ConflictError, InvalidInputError
from billing.ids import new_id
from billing.store.transaction import Page, PageRequest, Transaction

COMPLETION_WINDOW = timedelta(hours=24)
TAKEN_FOR = timedelta(seconds=10)
MOST_OPEN_BATCHES = 100  # of one tenant
ENDED: tuple[Status, ...] = ("failed", "completed", "expired", "cancelled")

_columns = batches.c


async def create_batch(
    tx: Transaction, caller: Caller, file_id: str, endpoint: str, labels: dict[str, str], output_seconds: int
) -> Batch:
    await lock_tenants(tx, [tenant_id := caller.tenant.id])
    if (await get_file(tx, tenant_id, file_id)).purpose != "batch":
        raise InvalidInputError("'input_file_id' is a batch's result, not an upload.", param="input_file_id")
    still_open = select(func.count()).where(
        _columns.tenant_id == tenant_id, _columns.taken_until.is_not(None)
    )
    if (await tx.connection.scalar(still_open) or 0) >= MOST_OPEN_BATCHES:
        raise ConflictError(
            f"A tenant may have {MOST_OPEN_BATCHES} open batches; wait for one, or cancel it."
        )
    batch = Batch(
        id=new_id("batch", tx.now),
        tenant_id=tenant_id,
        key_id=caller.key.id,
        endpoint=endpoint,
        input_file_id=file_id,
        labels=labels,
        output_seconds=output_seconds,
        created_at=tx.now,
        expires_at=tx.now + COMPLETION_WINDOW,
    )
    await tx.add(batches, batch, taken_until=tx.now)
    return batch


async def get_batch(tx: Transaction, tenant_id: str, batch_id: str) -> Batch:
    return await tx.get(batches, Batch, batch_id, _columns.tenant_id == tenant_id)


async def list_batches(tx: Transaction, tenant_id: str, page: PageRequest) -> Page[Batch]:
    return await tx.page(batches, Batch, page, _columns.tenant_id == tenant_id)


async def locked_batch(tx: Transaction, batch_id: str) -> Batch:
    await tx.connection.execute(
        select(_columns.id).where(_columns.id == batch_id).with_for_update(key_share=True)
    )
    return await tx.get(batches, Batch, batch_id)


async def cancel_batch(tx: Transaction, tenant_id: str, batch_id: str) -> Batch:
    await get_batch(tx, tenant_id, batch_id)
    batch = await move_on(tx, batch_id, ("validating", "in_progress"), "cancelling")
    if batch.status not in ("cancelling", "cancelled"):
        raise ConflictError(f"This batch is {batch.status}, so it cannot be cancelled.")
    return batch


async def move_on(
    tx: Transaction, batch_id: str, since: tuple[Status, ...], to: Status, **more: Any
) -> Batch:
    """Unless it has left the statuses `since`. Returns it as it is then."""
    if (batch := await locked_batch(tx, batch_id)).status in since:
        batch = replace(batch, status=to, times=batch.times | {to: tx.now}, **more)
        await tx.save(batches, batch, **({"taken_until": None} if to in ENDED else {}))
    return batch


async def end_batch(tx: Transaction, batch_id: str, sizes: Mapping[bool, int]) -> Batch:
    """Every line has its result, and those have these `sizes`."""
    if (batch := await locked_batch(tx, batch_id)).status in ENDED:
        return batch
    made: dict[str, str] = {}
    for failed, size in sizes.items():
        kind, expires_at = "error" if failed else "output", tx.now + timedelta(seconds=batch.output_seconds)
        made[f"{kind}_file_id"] = file_id = new_id("file", tx.now)
        name = f"{batch.id}_{kind}.jsonl"
        await tx.add(
            files,
            File(file_id, batch.tenant_id, "batch_output", name, size, tx.now, expires_at, batch.id, failed),
        )
    status: Status = (
        "cancelled" if batch.status == "cancelling" else "expired" if batch.totals.not_run else "completed"
    )
    return await move_on(tx, batch_id, (batch.status,), status, **made)


async def untaken_batches(tx: Transaction) -> list[tuple[str, str, Status]]:
    """Their ids, tenants and statuses, oldest first."""
    query = select(_columns.id, _columns.tenant_id, _columns.status).where(_columns.taken_until <= tx.now)
    return list((await tx.connection.execute(query.order_by(_columns.id))).tuples())


async def take_batch(tx: Transaction, batch_id: str, worker_id: str, *, keep: bool = True) -> Batch | None:
    """Or for longer; or without `keep`, give it up. `None` if it has ended or another worker has it."""
    is_free = (_columns.taken_until <= tx.now) | (
        _columns.taken_until.is_not(None) & (_columns.worker_id == worker_id)
    )
    taking = batches.update().where(_columns.id == batch_id, is_free)
    taken = await tx.connection.execute(
        taking.values(worker_id=worker_id, taken_until=tx.now + TAKEN_FOR * keep)
    )
    return await tx.get(batches, Batch, batch_id) if taken.rowcount else None
