import asyncio
from typing import Literal, NamedTuple

import jinja2

from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.documents.content import DocumentContent, credit_note_content, invoice_content
from saltgate.billing.invoices.repository import get_credit_note, get_invoice
from saltgate.billing.invoices.schemas import CreditNote, Invoice

Format = Literal["pdf", "html"]

MEDIA_TYPES = {"pdf": "application/pdf", "html": "text/html"}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("saltgate.billing.invoices.documents", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Document(NamedTuple):
    file_name: str
    content: bytes


async def document_content(tx: Transaction, subject: Invoice | CreditNote) -> DocumentContent:
    if isinstance(subject, Invoice):
        return invoice_content(subject)
    reverses = await get_credit_note(tx, subject.reverses_id) if subject.reverses_id else None
    return credit_note_content(subject, await get_invoice(tx, subject.invoice_id), reverses)


async def render(document: DocumentContent, file_format: Format) -> Document:
    content = await asyncio.to_thread(_as_pdf if file_format == "pdf" else as_html, document)
    stem = document.number or document.name.lower()
    return Document(f"{stem.replace('/', '-').replace(' ', '-')}.{file_format}", content)


def as_html(document: DocumentContent) -> bytes:
    """Render the document as one file, with no scripts and nothing to fetch."""
    return _TEMPLATES.get_template("document.html").render(document=document).encode()


def _as_pdf(document: DocumentContent) -> bytes:
    # Its libraries are large, and most workers never need them.
    from saltgate.billing.invoices.documents.pdf import as_pdf

    return as_pdf(document)
