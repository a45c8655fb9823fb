"""The outbox's messages: queueing, claiming and rescheduling them."""

from collections.abc import Awaitable, Callable, Collection
from datetime import datetime
from typing import Literal

from msgspec import Struct
from sqlalchemy import Column, ColumnElement, ForeignKey, Index, UniqueConstraint, case, func, literal, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.columns import TimeColumn, table_of
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.core.store.transaction import Insert, Page, PageRequest, Transaction, values_of

Topic = Literal[
    "alert",
    "tenant_alert",
    "link_mail",
    "mail",
    "notice",
    "password_reset",
    "retirement",
    "stripe_invoice",
    "stripe_top_up",
    "stripe_payment",
    "stripe_auto_top_up",
    "stripe_card",
]


class OutboxMessage(Struct, frozen=True):
    """Asks that `subject`, an id, be brought up to date. Asking again meanwhile only adds to `version`.

    `failures` counts tries in a row, and `refusals` all those that the other side answered with an error.
    """

    id: str
    topic: Topic
    subject: str
    tenant_id: str | None
    version: int
    failures: int
    refusals: int
    last_error: str | None
    due_at: datetime
    created_at: datetime


# Returns when to look at the subject again, if ever.
Handler = Callable[[OutboxMessage], Awaitable[datetime | None]]


class DeliveryError(Exception):
    """A failed delivery. If it was `refused`, the other side is no longer at work on the request."""

    def __init__(self, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.refused = refused


outbox = table_of(
    "outbox",
    OutboxMessage,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("leased_until", TimeColumn),
    UniqueConstraint("topic", "subject"),
    Index(None, "topic", "due_at"),  # what is due
)


async def enqueue(
    tx: Transaction, topic: Topic, subject: str, tenant_id: str | None, due_at: datetime | None = None
) -> None:
    due_at = due_at or tx.now
    message = OutboxMessage(new_id("out", tx.now), topic, subject, tenant_id, 0, 0, 0, None, due_at, tx.now)
    await tx.connection.execute(tx.upsert(outbox, _ask_again), values_of(message))


async def notify(tx: Transaction, subject: str, tenant_id: str) -> None:
    """Have a tenant told by mail of an alert, a payment, a credit note or a void invoice, by its id.

    Without mail nothing is queued, so that turning it on sends no old news.
    """
    if await sends_mail(tx):
        await enqueue(tx, "notice", subject, tenant_id)


def _ask_again(insert: Insert) -> Insert:
    changes = {"version": outbox.c.version + 1, "due_at": insert.excluded.due_at}
    return insert.on_conflict_do_update(index_elements=["topic", "subject"], set_=changes)


async def due_ids(tx: Transaction, topics: Collection[Topic], limit: int) -> list[str]:
    query = select(outbox.c.id).where(outbox.c.topic.in_(topics), *_can_start(tx))
    return list(await tx.connection.scalars(query.order_by(outbox.c.due_at, outbox.c.id).limit(limit)))


async def next_of_each_tenant(
    tx: Transaction, topic: Topic, busy: Collection[str], limit: int
) -> dict[str, str]:
    """One due message's id for each tenant that is not `busy`. Those that have failed least come first."""
    turn = outbox.c.failures, outbox.c.due_at
    place = func.row_number().over(partition_by=outbox.c.tenant_id, order_by=(*turn, outbox.c.id))
    due = select(outbox.c.tenant_id, outbox.c.id, *turn, place.label("place"))
    ranked = due.where(outbox.c.topic == topic, outbox.c.tenant_id.not_in(busy), *_can_start(tx)).subquery()
    query = select(ranked).where(ranked.c.place == 1).order_by(ranked.c.failures, ranked.c.due_at)
    return {row.tenant_id: row.id for row in await tx.connection.execute(query.limit(limit))}


async def claim(tx: Transaction, message_id: str, until: datetime) -> OutboxMessage | None:
    """Claim a message `until` then and return it, or `None` if another worker was first."""
    take = outbox.update().where(outbox.c.id == message_id, *_can_start(tx)).values(leased_until=until)
    rows = await tx.connection.execute(take.returning(*outbox.c[OutboxMessage.__struct_fields__]))
    return next((OutboxMessage(*row) for row in rows), None)


async def release(
    tx: Transaction, message: OutboxMessage, again_at: datetime | None, error: DeliveryError | None = None
) -> None:
    """End a claim, and delete or reschedule the message. One that was queued again meanwhile stays due."""
    this, unchanged = outbox.c.id == message.id, outbox.c.version == message.version
    if again_at is None:
        await tx.delete(outbox, this, unchanged)
    await tx.update(
        outbox,
        this,
        due_at=case((unchanged, literal(again_at or tx.now, TimeColumn)), else_=outbox.c.due_at),
        leased_until=None,
        failures=message.failures + 1 if error else 0,
        refusals=message.refusals + bool(error and error.refused),
        last_error=error and str(error),
    )


async def count_messages(tx: Transaction, topic: Topic, tenant_id: str) -> int:
    theirs = outbox.c.topic == topic, outbox.c.tenant_id == tenant_id
    return await tx.connection.scalar(select(func.count()).where(*theirs)) or 0


async def list_failing(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[OutboxMessage]:
    """A tenant's own webhooks are listed only with its `tenant_id`, since the operator cannot mend them."""
    theirs = await of_tenant(tx, outbox, tenant_id) or [outbox.c.topic != "tenant_alert"]
    return await tx.page(outbox, OutboxMessage, page, outbox.c.failures > 0, *theirs)


async def give_up(tx: Transaction, topic: Topic, created_before: datetime) -> None:
    await tx.delete(outbox, outbox.c.topic == topic, outbox.c.created_at < created_before)


def _can_start(tx: Transaction) -> tuple[ColumnElement[bool], ...]:
    return outbox.c.due_at <= tx.now, outbox.c.leased_until.is_(None) | (outbox.c.leased_until <= tx.now)
