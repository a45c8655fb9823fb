"""A row for each line of the invoices and credit notes that were issued."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Table

from billing.amounts import Amount
from billing.exports.schemas import Batches, Columns, Selection
from billing.invoices.repository import get_invoice
from billing.invoices.schemas import CreditNote, Invoice, Line
from billing.invoices.tables import credit_notes, invoices
from billing.store.database import Database
from billing.store.transaction import matching

COLUMNS: Columns = {
    "document": "code",
    "id": "code",
    "number": "code",
    "status": "code",
    "issued_at": "time",
    "due_at": "time",
    "credits_invoice": "code",
    "tenant_id": "code",
    "buyer_name": "text",
    "buyer_tax_id": "text",
    "kind": "code",
    "description": "text",
    "period_start": "time",
    "period_end": "time",
    "model": "text",
    "token_class": "code",
    "ttl": "code",
    "tier": "code",
    "price_id": "code",
    "tokens": "count",
    "price_per_million": "amount",
    "amount": "amount",
    "currency": "code",
}

_DOCUMENTS_AT_ONCE = 50


class Issued(NamedTuple):
    """An invoice, or a credit note for it."""

    invoice: Invoice
    note: CreditNote | None = None

    @property
    def document(self) -> Invoice | CreditNote:
        return self.note or self.invoice

    @property
    def lines(self) -> list[Line]:
        """What it adds to the tenant's debt, so a void invoice has none."""
        invoice, note = self
        if note is None:
            return [] if invoice.status == "void" else invoice.lines
        period = invoice.period_start, invoice.period_end
        taxes = [
            Line("tax", line.description, -note.tax, *period) for line in invoice.lines if line.kind == "tax"
        ]
        return [Line("credit", note.reason, -note.subtotal, *period), *taxes]


async def issued_documents(database: Database, selection: Selection) -> AsyncIterator[Sequence[Issued]]:
    """Invoices, then credit notes, by the time at which they were issued."""
    async for some in database.batches(
        invoices, Invoice, *_selected(invoices, invoices.c.finalized_at, selection), size=_DOCUMENTS_AT_ONCE
    ):
        yield [Issued(invoice) for invoice in some]
    selected = _selected(credit_notes, credit_notes.c.created_at, selection)
    async for notes in database.batches(credit_notes, CreditNote, *selected, size=_DOCUMENTS_AT_ONCE):
        async with database.read() as tx:
            documents = [Issued(await get_invoice(tx, note.invoice_id), note) for note in notes]
        yield documents


async def invoice_rows(database: Database, selection: Selection) -> Batches:
    async for documents in issued_documents(database, selection):
        # One that has no lines still has a row, so that the numbers show no gap.
        yield [_row(one, line) for one in documents for line in one.lines or [None]]  # type: ignore[list-item]


def _selected(
    table: Table, issued_at: ColumnElement[datetime], selection: Selection
) -> list[ColumnElement[bool]]:
    where = [*matching(table, tenant_id=selection.tenant_id), issued_at.is_not(None)]
    where += [issued_at >= selection.start] if selection.start else []
    return where + ([issued_at < selection.end] if selection.end else [])


def _row(issued: Issued, line: Line | None) -> tuple[object, ...]:
    invoice, note = issued
    document: tuple[object, ...]
    if note:
        document = "credit_note", note.id, note.number, None, note.created_at, None, invoice.number
    else:
        kind = "statement" if invoice.statement else "invoice"
        document = (
            kind,
            invoice.id,
            invoice.number,
            invoice.status,
            invoice.finalized_at,
            invoice.due_at,
            None,
        )
    fields = "kind", "description", "period_start", "period_end", "model", "token_class", "ttl", "tier"
    return (
        *document,
        *(invoice.tenant_id, invoice.buyer.name, invoice.buyer.tax_id),
        *(line and getattr(line, name) for name in (*fields, "price_id", "quantity", "unit_price")),
        line.amount if line else Amount(),
        invoice.currency,
    )
