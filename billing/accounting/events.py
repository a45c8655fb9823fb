"""The books as a series of events: each invoice, voiding, credit note and payment, and each day's usage."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from saltgate.billing.accounting import figures
from saltgate.billing.accounting.figures import Figures
from saltgate.billing.accounting.query import Scope
from saltgate.billing.accounting.repository import Span
from saltgate.billing.accounting.usage_totals import usage_between
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.ledger.payments import PaymentKind
from saltgate.billing.ledger.schemas import INVOICED_KINDS, LedgerEntry, NewEntry

_OF_AN_INVOICE = {*INVOICED_KINDS, "rounding"}


@dataclass(frozen=True)
class Event:
    """`kind` is "invoice", "void" or that of its entries. The id is always the same, and sorts by time."""

    id: str
    at: datetime
    day: str
    tenant_id: str
    kind: str
    figures: Figures
    entries: list[NewEntry]
    reference: str | None = None
    invoice_id: str | None = None
    payment_id: str | None = None


async def daily_events(
    database: Database, scope: Scope, *, with_usage: bool = True, backwards: bool = False
) -> AsyncIterator[list[Event]]:
    """The events of each billing day that has any, in order. A slow reader holds no transaction open."""
    rest = Span(scope.tenant_id, scope.start, scope.end)
    while True:
        async with database.snapshot() as tx:
            if (moment := await rest.first_event(tx, with_usage=with_usage, backwards=backwards)) is None:
                return
            day = scope.calendar.day_of(moment)
            start, end = max(day.start, scope.start or day.start), min(day.end, scope.end or day.end)
            events = await _documents(tx, Span(scope.tenant_id, start, end), day.name)
            if with_usage:
                charged = await usage_between(tx, scope.tenant_id, start, end)
                events += [_of_usage(tenant_id, cost, start, day.name) for tenant_id, cost in charged.items()]
        chosen = (event for event in events if event.tenant_id in scope.customers)
        yield sorted(chosen, key=lambda event: event.id, reverse=backwards)
        rest = rest._replace(end=start) if backwards else rest._replace(start=end)


def _of_usage(tenant_id: str, cost: Amount, start: datetime, day: str) -> Event:
    moved, entries = figures.of_entry("usage", -cost), [NewEntry("usage", -cost)]
    return Event(_id(start, tenant_id), start, day, tenant_id, "usage", moved, entries)


async def _documents(tx: Transaction, span: Span, day: str) -> list[Event]:
    of_invoices: dict[str | None, list[NewEntry]] = defaultdict(list)  # by reference
    of_others: dict[str | None, list[LedgerEntry]] = defaultdict(list)  # by credit note, or else by id
    for entry in await span.entries(tx):
        if entry.kind in _OF_AN_INVOICE:
            of_invoices[entry.reference].append(NewEntry(entry.kind, entry.change))
        else:
            of_others[entry.reference if entry.kind.startswith("credit_note") else entry.id].append(entry)
    credited = await span.credited_invoices(tx) if of_others else {}
    events = [_of_entries(entries, credited.get(key), day) for key, entries in of_others.items()]
    for is_voiding, at, invoice_id, tenant_id, number, amounts in await span.invoice_events(tx):
        kind, event_id, entries = "invoice", _id(at, invoice_id), of_invoices[number]
        if is_voiding:
            kind, event_id, entries = "void", _id(at, f"f{invoice_id[-13:]}"), of_invoices[f"{number} void"]
        moved = figures.of_invoice(amounts, is_voiding=is_voiding)
        events.append(Event(event_id, at, day, tenant_id, kind, moved, entries, number, invoice_id))
    return events


def _of_entries(entries: list[LedgerEntry], invoice_id: str | None, day: str) -> Event:
    """The event of one entry, or of a credit note and its tax."""
    first = entries[0]
    return Event(
        id=_id(first.created_at, first.id),
        at=first.created_at,
        day=day,
        tenant_id=first.tenant_id,
        kind=first.kind.removesuffix("_tax"),
        reference=first.reference,
        invoice_id=invoice_id,
        payment_id=first.id if first.kind in get_args(PaymentKind) else None,
        figures=figures.added(figures.of_entry(entry.kind, entry.change) for entry in entries),
        entries=[NewEntry(entry.kind, entry.change) for entry in entries],
    )


def _id(at: datetime, source_id: str) -> str:
    return f"{ids_from('mov', at)}{source_id[-14:]}"
