"""A row for each line of the invoices and credit notes that were issued."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.schemas import UNIT_COLUMNS, Batches, Columns, Selection
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.invoices.schemas import CreditNote, Invoice, InvoiceLine
from saltgate.billing.invoices.tables import credit_notes, invoices
from saltgate.billing.prices.meters import METERS, TOKEN_CLASSES, unit_meters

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
    "invoice_period_start": "time",
    "invoice_period_end": "time",
    "purchase_order": "text",
    **UNIT_COLUMNS,
}

_DOCUMENTS_AT_ONCE = 50


class IssuedDocument(NamedTuple):
    """An invoice, or a credit note for it."""

    invoice: Invoice
    note: CreditNote | None = None

    @property
    def document(self) -> Invoice | CreditNote:
        return self.note or self.invoice

    @property
    def lines(self) -> list[InvoiceLine]:
        """The lines that the document adds to the tenant's debt, so a void invoice has none."""
        invoice, note = self
        if note is None:
            return [] if invoice.status == "void" else invoice.lines
        period = invoice.period_start, invoice.period_end
        tax_names = [line.description for line in invoice.lines if line.kind == "tax"]
        taxes = [InvoiceLine("tax", name, -note.tax, *period) for name in tax_names]
        return [InvoiceLine("credit", note.reason, -note.subtotal, *period), *taxes]


async def issued_documents(
    database: Database, selection: Selection
) -> AsyncIterator[Sequence[IssuedDocument]]:
    """Invoices, then credit notes, oldest first. It has drafts only if it is asked for that status."""
    wanted = selection.invoices
    wanted = replace(wanted, tenant_id=selection.tenant_id, status=wanted.status or "issued")
    async with database.read() as tx:
        of_invoices, of_notes = await wanted.of_invoices(tx), await wanted.of_credit_notes(tx)
    selected = of_invoices + _in_range(invoices.c.finalized_at, selection)
    async for some in database.batches(invoices, Invoice, *selected, size=_DOCUMENTS_AT_ONCE):
        yield [IssuedDocument(invoice) for invoice in some]
    selected = of_notes + _in_range(credit_notes.c.created_at, selection)
    async for notes in database.batches(credit_notes, CreditNote, *selected, size=_DOCUMENTS_AT_ONCE):
        async with database.read() as tx:
            documents = [IssuedDocument(await get_invoice(tx, note.invoice_id), note) for note in notes]
        yield documents


async def invoice_rows(database: Database, selection: Selection) -> Batches:
    async for documents in issued_documents(database, selection):
        # One that has no lines still has a row, so that the numbers show no gap.
        yield [_row(one, line) for one in documents for line in one.lines or [None]]  # type: ignore[list-item]


def _in_range(issued_at: ColumnElement[datetime], selection: Selection) -> list[ColumnElement[bool]]:
    where = [issued_at >= selection.start] if selection.start else []
    return where + ([issued_at < selection.end] if selection.end else [])


def _row(issued: IssuedDocument, line: InvoiceLine | None) -> tuple[object, ...]:
    invoice, note = issued
    document: tuple[object, ...]
    if note:
        document = "credit_note", note.id, note.number, None, note.created_at, None, invoice.number
    else:
        kind, dates = "statement" if invoice.statement else "invoice", (invoice.finalized_at, invoice.due_at)
        document = kind, invoice.id, invoice.number, invoice.status, *dates, None
    fields = "kind", "description", "period_start", "period_end", "model", "meter", "ttl", "tier", "price_id"
    quantities, per_million = {}, None
    if line and line.meter and line.unit_price is not None:
        quantities = {"tokens" if line.meter in TOKEN_CLASSES else line.meter: line.quantity}
        per_million = METERS[line.meter].cost(line.unit_price, 1_000_000)
    return (
        *document,
        *(invoice.tenant_id, invoice.buyer.name, invoice.buyer.tax_id),
        *(line and getattr(line, name) for name in fields),
        *(quantities.get("tokens"), per_million, line.amount if line else Amount(), invoice.currency),
        *(invoice.period_start, invoice.period_end, invoice.purchase_order),
        *map(quantities.get, unit_meters()),
    )
