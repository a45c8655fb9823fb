"""The rows behind a figure: each event that moved it, and by how much."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime

from msgspec import Struct

from saltgate.billing.accounting.events import Event, daily_events
from saltgate.billing.accounting.figures import MOVED_BY_USAGE, Figure
from saltgate.billing.accounting.query import Customer, ReportQuery, Scope
from saltgate.billing.accounting.repository import Span
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import time_of
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import PageRequest


class Movement(Struct, frozen=True):
    """What an event added to a figure. A day's usage is one event, at the start of that billing day."""

    id: str
    at: datetime
    date: str
    tenant_id: str
    tenant_name: str
    kind: str
    reference: str | None
    invoice_id: str | None
    payment_id: str | None
    amount: Amount
    currency: str


class MovementPage(Struct, frozen=True):
    """A page of movements, newest first. `totals`, by currency, cover all pages."""

    figure: Figure
    start: datetime | None
    end: datetime | None
    totals: dict[str, Amount]
    data: list[Movement]
    next_cursor: str | None


async def list_movements(database: Database, query: ReportQuery, page: PageRequest) -> MovementPage:
    query.take_only("movements", "from", "to", "figure")
    figure = query.figure or "balance"
    async with database.snapshot() as tx:
        scope = await Scope.of(tx, query)
        sums = await Span(scope.tenant_id, scope.start, scope.end).sums(tx)
    totals: dict[str, Amount] = defaultdict(Amount)
    for tenant_id, customer in scope.customers.items():
        if figure in sums[tenant_id]:
            totals[customer.currency] += sums[tenant_id][figure]
    rest, rows = scope, []
    if page.cursor:
        end = scope.calendar.day_of(time_of(page.cursor)).end
        rest = replace(scope, end=min(end, scope.end or end))
    async with aclosing(daily_movements(database, rest, figure, backwards=True)) as days:
        async for movements in days:
            rows += [one for one in movements if not page.cursor or one.id < page.cursor]
            if len(rows) > page.limit:
                break
    cursor = rows[page.limit - 1].id if len(rows) > page.limit else None
    return MovementPage(figure, scope.start, scope.end, dict(totals), rows[: page.limit], cursor)


async def daily_movements(
    database: Database, scope: Scope, figure: Figure, *, backwards: bool = False
) -> AsyncGenerator[list[Movement], None]:
    async for events in daily_events(
        database, scope, with_usage=figure in MOVED_BY_USAGE, backwards=backwards
    ):
        yield [
            _movement(one, figure, scope.customers[one.tenant_id]) for one in events if figure in one.figures
        ]


def _movement(event: Event, figure: Figure, customer: Customer) -> Movement:
    return Movement(
        id=event.id,
        at=event.at,
        date=event.day,
        tenant_id=event.tenant_id,
        tenant_name=customer.name,
        kind=event.kind,
        reference=event.reference,
        invoice_id=event.invoice_id,
        payment_id=event.payment_id,
        amount=event.figures[figure],
        currency=customer.currency,
    )
