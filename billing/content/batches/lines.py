"""The lines of a batch. Each holds its request's body until its result replaces that."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import func, select

from saltgate.billing.content.batches.files import LIMIT_IN_ALL, room_in_all
from saltgate.billing.content.batches.schemas import BatchLine, BatchProblem, BatchTotals, LineResult
from saltgate.billing.content.batches.service import locked_batch
from saltgate.billing.content.batches.tables import batch_lines, batches
from saltgate.billing.core.store.transaction import Transaction, skip_existing

_NO_ROOM = BatchProblem("storage_limit_exceeded", f"{LIMIT_IN_ALL} What is left did not run.")

_columns = batch_lines.c


async def add_lines(tx: Transaction, batch_id: str, lines: Sequence[BatchLine]) -> None:
    """Store lines of a batch that is being validated, skipping those that are there already."""
    if lines and (await locked_batch(tx, batch_id)).status == "validating":
        rows = [
            {
                "batch_id": batch_id,
                "number": one.number,
                "custom_id": one.custom_id.encode(),
                "content": one.body,
            }
            for one in lines
        ]
        await tx.connection.execute(tx.upsert(batch_lines, skip_existing), rows)


async def open_lines(tx: Transaction, batch_id: str, after: int, limit: int) -> list[BatchLine]:
    """The next lines that have no result."""
    query = select(_columns.number, _columns.custom_id, _columns.content).where(
        _columns.batch_id == batch_id, _columns.number > after, _columns.failed.is_(None)
    )
    rows = await tx.connection.execute(query.order_by(_columns.number).limit(limit))
    return [BatchLine(number, custom_id.decode(), body) for number, custom_id, body in rows]


async def begin_lines(tx: Transaction, batch_id: str, after: int, limit: int) -> list[BatchLine]:
    """Return the next open lines and note that they were reached, or none if the batch is to stop."""
    batch = await locked_batch(tx, batch_id)
    goes_on = batch.status == "in_progress" and not batch.problems
    if not (goes_on and (lines := await open_lines(tx, batch_id, after, limit))):
        return []
    if await room_in_all(tx, batch.tenant_id) < 0:
        await tx.save(batches, replace(batch, problems=[_NO_ROOM]))
        return []
    await tx.save(batches, replace(batch, reached=max(batch.reached, lines[-1].number)))
    return lines


async def add_results(tx: Transaction, batch_id: str, results: Sequence[LineResult]) -> None:
    """Store results and add them to the batch's totals. A line keeps its first result."""
    batch = await locked_batch(tx, batch_id)
    totals = batch.totals
    for one in results:
        is_open = _columns.batch_id == batch_id, _columns.number == one.number, _columns.failed.is_(None)
        if await tx.update(batch_lines, *is_open, content=one.text, failed=one.failed):
            totals = BatchTotals(
                totals.lines,
                totals.completed + (not one.failed),
                totals.failed + one.failed,
                totals.not_run + (not one.was_run),
                totals.tokens + one.tokens,
                totals.reasoning_tokens + one.reasoning_tokens,
                totals.cost + one.cost,
                totals.stored_bytes + len(one.text),
            )
    await tx.save(batches, replace(batch, totals=totals))


async def result_sizes(tx: Transaction, batch_id: str) -> dict[bool, int]:
    """The bytes of a batch's results, by whether their lines failed."""
    size = func.sum(func.length(_columns.content))
    query = select(_columns.failed, size).where(_columns.batch_id == batch_id).group_by(_columns.failed)
    return {failed: int(size) for failed, size in await tx.connection.execute(query)}


async def delete_some_lines(tx: Transaction, batch_id: str, limit: int) -> bool:
    """Delete up to `limit` of a batch's lines, and return whether there may be more."""
    return await tx.delete_some(_columns.number, limit, _columns.batch_id == batch_id)
