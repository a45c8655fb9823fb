import asyncio
from typing import Literal, NamedTuple

from billing.documents.html import as_html
from billing.documents.sheet import Sheet, credit_note_sheet, invoice_sheet
from billing.invoices.repository import get_invoice
from billing.invoices.schemas import CreditNote, Invoice
from billing.store.transaction import Transaction

Format = Literal["pdf", "html"]

MEDIA_TYPES = {"pdf": "application/pdf", "html": "text/html"}


class Document(NamedTuple):
    file_name: str
    content: bytes


async def sheet_of(tx: Transaction, subject: Invoice | CreditNote) -> Sheet:
    if isinstance(subject, Invoice):
        return invoice_sheet(subject)
    return credit_note_sheet(subject, await get_invoice(tx, subject.invoice_id))


async def render(sheet: Sheet, file_format: Format) -> Document:
    content = await asyncio.to_thread(_as_pdf if file_format == "pdf" else as_html, sheet)
    stem = sheet.number or sheet.name.lower()
    return Document(f"{stem.replace('/', '-').replace(' ', '-')}.{file_format}", content)


def _as_pdf(sheet: Sheet) -> bytes:
    from billing.documents.pdf import as_pdf  # its libraries are large, and most workers never need them

    return as_pdf(sheet)
