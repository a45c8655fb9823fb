from collections.abc import Collection
from datetime import datetime

from sqlalchemy import ColumnElement, Executable, case, func, literal, or_, select

from billing.accounts.repository import of_tenant
from billing.ids import new_id
from billing.outbox.schemas import DeliveryError, Message, Topic
from billing.outbox.tables import outbox
from billing.store.columns import TimeColumn
from billing.store.transaction import Insert, Page, PageRequest, Transaction, matching, values_of


async def enqueue(
    tx: Transaction, topic: Topic, subject: str, tenant_id: str | None, due_at: datetime | None = None
) -> None:
    message = Message(
        new_id("out", tx.now), topic, subject, tenant_id, 0, 0, 0, None, due_at or tx.now, tx.now
    )
    await tx.connection.execute(tx.upsert(outbox, _ask_again), values_of(message))


def _ask_again(insert: Insert) -> Executable:
    changes = {"version": outbox.c.version + 1, "due_at": insert.excluded.due_at}
    return insert.on_conflict_do_update(index_elements=["topic", "subject"], set_=changes)


async def due_ids(tx: Transaction, topics: Collection[Topic], limit: int) -> list[str]:
    query = select(outbox.c.id).where(outbox.c.topic.in_(topics), *_can_start(tx))
    return list(await tx.connection.scalars(query.order_by(outbox.c.due_at, outbox.c.id).limit(limit)))


async def lease(tx: Transaction, message_id: str, until: datetime) -> Message | None:
    """`None` if another worker was first."""
    take = outbox.update().where(outbox.c.id == message_id, *_can_start(tx)).values(leased_until=until)
    rows = await tx.connection.execute(
        take.returning(*(outbox.c[name] for name in Message.__struct_fields__))
    )
    return next((Message(*row) for row in rows), None)


async def release(
    tx: Transaction, message: Message, again_at: datetime | None, error: DeliveryError | None = None
) -> None:
    """One that was asked for again while it was being worked on stays due."""
    this, unchanged = outbox.c.id == message.id, outbox.c.version == message.version
    if again_at is None:
        await tx.connection.execute(outbox.delete().where(this, unchanged))
    due_at = case((unchanged, literal(again_at or tx.now, TimeColumn)), else_=outbox.c.due_at)
    await tx.connection.execute(
        outbox.update()
        .where(this)
        .values(
            due_at=due_at,
            leased_until=None,
            failures=message.failures + 1 if error else 0,
            refusals=message.refusals + bool(error and error.refused),
            last_error=error and str(error),
        )
    )


async def count_messages(tx: Transaction, topic: Topic, tenant_id: str) -> int:
    theirs = matching(outbox, topic=topic, tenant_id=tenant_id)
    return await tx.connection.scalar(select(func.count()).where(*theirs)) or 0


async def list_failing(tx: Transaction, page: PageRequest, *, tenant_id: str | None = None) -> Page[Message]:
    return await tx.page(
        outbox, Message, page, outbox.c.failures > 0, *await of_tenant(tx, outbox, tenant_id)
    )


async def give_up(tx: Transaction, topic: Topic, created_before: datetime) -> None:
    old = outbox.c.topic == topic, outbox.c.created_at < created_before
    await tx.connection.execute(outbox.delete().where(*old))


def _can_start(tx: Transaction) -> tuple[ColumnElement[bool], ...]:
    return outbox.c.due_at <= tx.now, or_(outbox.c.leased_until.is_(None), outbox.c.leased_until <= tx.now)
