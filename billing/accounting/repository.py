"""The ledger's entries and the issued invoices of a range of time, one by one or summed."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, select

from saltgate.billing.accounting import figures
from saltgate.billing.accounting.figures import Figures, InvoiceAmounts
from saltgate.billing.accounting.tables import IS_USAGE, NOT_USAGE
from saltgate.billing.accounting.usage_totals import entered_between, usage_between
from saltgate.billing.core.store.columns import SumAmounts
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.invoices.tables import credit_notes, invoices
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import ledger_entries

_entries = ledger_entries.c
_INVOICE_EVENTS = {False: invoices.c.finalized_at, True: invoices.c.voided_at}  # by whether it is a voiding
_AMOUNTS = invoices.c[InvoiceAmounts._fields]


class InvoiceEvent(NamedTuple):
    """The issuing of an invoice, or its voiding."""

    is_voiding: bool
    at: datetime
    invoice_id: str
    tenant_id: str
    number: str
    amounts: InvoiceAmounts


class Span(NamedTuple):
    """A tenant's books, or everyone's, in a half-open range of time."""

    tenant_id: str | None
    start: datetime | None
    end: datetime | None

    async def sums(self, tx: Transaction) -> Mapping[str, Figures]:
        """What the span added to each tenant's figures. Any that it lacks is 0."""
        parts: dict[str, list[Figures]] = defaultdict(list)
        for tenant_id, cost in (await usage_between(tx, *self)).items():
            parts[tenant_id].append(figures.of_entry("usage", -cost))
        key = _entries.tenant_id, _entries.kind, _entries.credit
        query = select(*key, SumAmounts(_entries.amount)).where(NOT_USAGE, *self._entries).group_by(*key)
        for tenant_id, kind, credit, amount in await tx.connection.execute(query):
            parts[tenant_id].append(figures.of_entry(kind, amount if credit == "tenant" else -amount))
        for is_voiding, at in _INVOICE_EVENTS.items():
            query = select(invoices.c.tenant_id, *map(SumAmounts, _AMOUNTS)).where(*self._invoices(at))
            for tenant_id, *sums in await tx.connection.execute(query.group_by(invoices.c.tenant_id)):
                parts[tenant_id].append(figures.of_invoice(InvoiceAmounts(*sums), is_voiding=is_voiding))
        return defaultdict(lambda: figures.added([]), {one: figures.added(parts[one]) for one in parts})

    async def entries(self, tx: Transaction) -> list[LedgerEntry]:
        """All but those for usage, oldest first."""
        return (await tx.all(ledger_entries, LedgerEntry, NOT_USAGE, *self._entries))[::-1]

    async def invoice_events(self, tx: Transaction) -> list[InvoiceEvent]:
        events = []
        for is_voiding, at in _INVOICE_EVENTS.items():
            query = select(at, *invoices.c["id", "tenant_id", "number"], *_AMOUNTS).where(*self._invoices(at))
            for moment, invoice_id, tenant_id, number, *amounts in await tx.connection.execute(query):
                events.append(
                    InvoiceEvent(is_voiding, moment, invoice_id, tenant_id, number, InvoiceAmounts(*amounts))
                )
        return events

    async def credited_invoices(self, tx: Transaction) -> dict[str | None, str]:
        """The id of each credit note's invoice, by the note's number."""
        numbers = select(_entries.reference).where(NOT_USAGE, *self._entries)
        query = select(*credit_notes.c["number", "invoice_id"]).where(credit_notes.c.number.in_(numbers))
        return dict((await tx.connection.execute(query)).all())

    async def first_event(self, tx: Transaction, *, with_usage: bool, backwards: bool) -> datetime | None:
        """When the span's first entry, issuing or voiding was, or with `backwards`, its last."""
        kinds = [NOT_USAGE, IS_USAGE] if with_usage else [NOT_USAGE]
        searches = [(_entries.created_at, _entries.id, [kind, *self._entries]) for kind in kinds]
        searches += [(at, at, self._invoices(at)) for at in _INVOICE_EVENTS.values()]
        firsts = (
            select(at).where(*where).order_by(order.desc() if backwards else order).limit(1).scalar_subquery()
            for at, order, where in searches
        )
        found = filter(None, (await tx.connection.execute(select(*firsts))).one())
        return (max if backwards else min)(found, default=None)

    @property
    def _entries(self) -> list[ColumnElement[bool]]:
        return [*matching(ledger_entries, tenant_id=self.tenant_id), *entered_between(self.start, self.end)]

    def _invoices(self, at: ColumnElement[datetime]) -> list[ColumnElement[bool]]:
        where = [*matching(invoices, tenant_id=self.tenant_id), at.is_not(None)]
        return where + ([at >= self.start] if self.start else []) + ([at < self.end] if self.end else [])
