from functools import partial
from pathlib import Path
from typing import Any

import click

from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import credit_notes, drafts, issuing, listing, repository, review, settling
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.documents.content import as_issued
from saltgate.billing.invoices.documents.service import Format, document_content, render
from saltgate.billing.invoices.listing import InvoiceFilter, InvoiceTotals
from saltgate.billing.invoices.schemas import (
    CreditNote,
    DraftChange,
    Invoice,
    NewCreditNote,
    NewInvoice,
    NewPayment,
)
from saltgate.billing.metering.query import parse_time
from saltgate.gateway.cli.files import OUTPUT, format_by_name, writing
from saltgate.gateway.cli.jobs import database_command, database_job, database_report, every_page
from saltgate.gateway.cli.options import from_options, invoice_filter_options
from saltgate.gateway.cli.settings import choice_of
from saltgate.gateway.telemetry.logs import configure_logging


@click.group()
def invoices() -> None:
    """Manage invoices. INVOICE is an id or a number, and TENANT an id or a name."""


@invoices.command("list")
@click.option("--tenant", help="Only this one's.")
@invoice_filter_options
@database_report
async def list_invoices(tx: Transaction, **filters: Any) -> list[Invoice]:
    """List invoices and statements, newest first."""
    return await every_page(partial(listing.list_invoices, tx, wanted=InvoiceFilter(**filters)))


@invoices.command("totals")
@click.option("--tenant", help="Only this one's.")
@invoice_filter_options
@database_report
async def show_totals(tx: Transaction, **filters: Any) -> list[InvoiceTotals]:
    """Add up invoices and credit notes, in each currency."""
    return await listing.invoice_totals(tx, InvoiceFilter(**filters))


@invoices.command("show")
@click.argument("invoice")
@database_report
async def show_document(tx: Transaction, invoice: str) -> Invoice | CreditNote:
    """Show an invoice or a credit note."""
    return await repository.get_document(tx, invoice)


@invoices.command("save")
@click.argument("invoice")
@click.option("--format", "file_format", type=choice_of(Format), help="[default: by the name, or pdf]")
@click.option("--output", "-o", type=OUTPUT, help="A file.  [default: named after the number]")
@click.option("--as-issued", "is_as_issued", is_flag=True, help="Without later payments and credit notes.")
@database_command
async def save_document(
    database: Database, invoice: str, file_format: Format | None, output: Path | None, is_as_issued: bool
) -> None:
    """Save an invoice or a credit note as PDF or HTML."""
    async with database.read() as tx:
        found = await repository.get_document(tx, invoice)
        document = await document_content(
            tx, as_issued(found) if is_as_issued and isinstance(found, Invoice) else found
        )
    suffixes: dict[str, Format] = {".pdf": "pdf", ".html": "html"}
    name, content = await render(document, file_format or format_by_name(output, suffixes) or "pdf")
    with writing(output or Path(name)) as file:
        file.write(content)
    if output is None:
        click.echo(name)


@invoices.command("preview")
@click.argument("tenant")
@database_report
async def preview_invoice(tx: Transaction, tenant_id: str) -> Invoice:
    """Show what a draft would hold now."""
    return await drafts.preview_invoice(tx, tenant_id)


@invoices.command("draft")
@click.argument("tenant")
@click.option("--until", metavar="TIME", help="Or a date, in the billing time zone.  [default: now]")
@database_job
async def draft_invoice(tx: Transaction, tenant_id: str, until: str | None) -> Invoice:
    """Draft an invoice of all that is on none yet."""
    end = None if until is None else parse_time(until, (await get_settings(tx)).zone, "until")
    return await drafts.draft_invoice(tx, NewInvoice(tenant_id, end))


@invoices.command("discard")
@click.argument("invoice")
@database_job
async def discard_draft(tx: Transaction, invoice: str) -> None:
    """Delete a draft. What it held goes on the next invoice."""
    await drafts.discard_draft(tx, await _id_of(tx, invoice))


@invoices.command("update")
@click.argument("invoice")
@click.option("--purchase-order", required=True, metavar="TEXT|none", help="For this draft only.")
@database_job
async def change_draft(tx: Transaction, invoice: str, **options: str) -> Invoice:
    """Correct a draft."""
    return await review.change_draft(tx, await _id_of(tx, invoice), from_options(DraftChange, options))


@invoices.command("refresh")
@click.argument("invoice")
@database_job
async def refresh_draft(tx: Transaction, invoice: str) -> Invoice:
    """Give a draft today's names, addresses, tax and balance."""
    return await review.refresh_draft(tx, await _id_of(tx, invoice))


@invoices.command("finalize")
@click.argument("invoice")
@click.option("--revision", type=int, help="Refuse unless the draft is still at this one.")
@click.option("--as-drafted", is_flag=True, help="Even if names, addresses or tax have changed since.")
@database_job
async def finalize_invoice(tx: Transaction, invoice: str, **options: Any) -> Invoice:
    """Issue a draft just as it reads. It never changes again."""
    return await issuing.finalize_invoice(tx, await _id_of(tx, invoice), **options)


@invoices.command("pay")
@click.argument("invoice")
@click.option("--amount", metavar="AMOUNT", help="[default: all that remains]")
@click.option("--reference", help="Such as a transfer's id. Each counts only once.")
@database_job
async def pay_invoice(tx: Transaction, invoice: str, **options: str | None) -> Invoice:
    """Enter a payment that did not come through Stripe."""
    return await settling.pay_invoice(tx, await _id_of(tx, invoice), from_options(NewPayment, options))


@invoices.command("credit")
@click.argument("invoice")
@click.option("--reason", required=True, help="It is printed on the note.")
@click.option("--amount", metavar="AMOUNT", help="With tax.  [default: all that is not yet credited]")
@click.option("--reference", help="Such as a ticket's id. Each makes only one note.")
@database_job
async def credit_invoice(tx: Transaction, invoice: str, **options: str | None) -> CreditNote:
    """Issue a credit note."""
    invoice_id = await _id_of(tx, invoice)
    return await credit_notes.create_credit_note(tx, invoice_id, from_options(NewCreditNote, options))


@invoices.command("void")
@click.argument("invoice")
@database_job
async def void_invoice(tx: Transaction, invoice: str) -> Invoice:
    """Cancel an invoice. What it billed goes on the next one."""
    return await issuing.void_invoice(tx, await _id_of(tx, invoice))


@invoices.command("close")
@database_command
async def close(database: Database) -> list[str]:
    """Close the months that are over, as a running server does by itself. Lists the new invoices' ids."""
    configure_logging("auto")
    return await close_months(database)


async def _id_of(tx: Transaction, id_or_number: str) -> str:
    if isinstance(found := await repository.get_document(tx, id_or_number), CreditNote):
        raise InvalidInputError(f"{found.number} is a credit note, not an invoice.")
    return found.id
