from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import func, select

from billing.batches.schemas import Line, Result, Totals
from billing.batches.service import locked_batch
from billing.batches.tables import batch_lines, batches
from billing.store.transaction import Transaction, skip_existing
from billing.tokens import Tokens

_columns = batch_lines.c


async def add_lines(tx: Transaction, batch_id: str, lines: Sequence[Line]) -> None:
    """Those that are there already stay as they are."""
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


async def open_lines(tx: Transaction, batch_id: str, after: int, limit: int) -> list[Line]:
    """Those without a result."""
    query = select(_columns.number, _columns.custom_id, _columns.content).where(
        _columns.batch_id == batch_id, _columns.number > after, _columns.failed.is_(None)
    )
    rows = await tx.connection.execute(query.order_by(_columns.number).limit(limit))
    return [Line(number, custom_id.decode(), body) for number, custom_id, body in rows]


async def begin_lines(tx: Transaction, batch_id: str, after: int, limit: int) -> list[Line]:
    """The next open lines, unless the batch is to stop."""
    batch = await locked_batch(tx, batch_id)
    if batch.status != "in_progress" or not (lines := await open_lines(tx, batch_id, after, limit)):
        return []
    await tx.save(batches, replace(batch, reached=max(batch.reached, lines[-1].number)))
    return lines


async def add_results(tx: Transaction, batch_id: str, results: Sequence[Result]) -> None:
    """A line keeps its first result."""
    batch = await locked_batch(tx, batch_id)
    totals = batch.totals
    for one in results:
        is_open = _columns.batch_id == batch_id, _columns.number == one.number, _columns.failed.is_(None)
        update = batch_lines.update().where(*is_open).values(content=one.text, failed=one.failed)
        if (await tx.connection.execute(update)).rowcount:
            totals = Totals(
                totals.lines,
                totals.completed + (not one.failed),
                totals.failed + one.failed,
                totals.not_run + (not one.was_run),
                Tokens.total([*totals.tokens.counts(), *one.tokens.counts()]),
                totals.reasoning_tokens + one.reasoning_tokens,
                totals.cost + one.cost,
            )
    await tx.save(batches, replace(batch, totals=totals))


async def result_sizes(tx: Transaction, batch_id: str) -> dict[bool, int]:
    """By whether they failed."""
    query = select(_columns.failed, func.sum(func.length(_columns.content))).where(
        _columns.batch_id == batch_id
    )
    return {
        failed: int(size) for failed, size in await tx.connection.execute(query.group_by(_columns.failed))
    }


async def delete_some_lines(tx: Transaction, batch_id: str, limit: int) -> bool:
    """Whether there may be more."""
    own = _columns.batch_id == batch_id
    some = select(_columns.number).where(own).limit(limit)
    return (
        await tx.connection.execute(batch_lines.delete().where(own, _columns.number.in_(some)))
    ).rowcount > 0
