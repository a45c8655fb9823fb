"""Finalizing and voiding: the two steps at which an invoice reaches the ledger."""

from collections.abc import Iterator
from datetime import timedelta

from msgspec.structs import replace

from billing.accounts.repository import get_tenant_locked
from billing.alerts.repository import raise_alert
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError
from billing.invoices import repository
from billing.invoices.drafts import brought_up_to_date, release
from billing.invoices.overdue import alert_data, resume_if_settled
from billing.invoices.schemas import Invoice
from billing.invoices.settling import apply_funds
from billing.invoices.tables import invoices
from billing.ledger.schemas import Move
from billing.ledger.service import post
from billing.outbox.repository import enqueue
from billing.settings.service import get_settings
from billing.store.transaction import Transaction


async def finalize_invoice(tx: Transaction, invoice_id: str) -> Invoice:
    """Doing it again changes nothing."""
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status == "void":
        raise ConflictError(f"{invoice.number} is void.")
    if invoice.status != "draft":
        return invoice
    tenant, settings = await get_tenant_locked(tx, invoice.tenant_id), await get_settings(tx)
    billed = await repository.billed_so_far(tx, tenant.id)
    invoice = await brought_up_to_date(tx, invoice, tenant, settings, billed)
    number = await repository.next_number(tx, "invoice", settings.invoice_prefix)
    invoice = replace(invoice, number=number, finalized_at=tx.now)
    if invoice.amount_due:
        invoice = replace(invoice, status="finalized", due_at=tx.now + timedelta(days=settings.days_to_pay))
        await enqueue(tx, "stripe_invoice", invoice.id, tenant.id)
    else:
        invoice = replace(invoice, status="paid", paid_at=tx.now)
    await tx.save(invoices, invoice)
    await post(tx, tenant.id, *moves_of(invoice))
    if invoice.total < Amount():
        await apply_funds(tx, tenant.id)
    await raise_alert(tx, "invoice.finalized", invoice.id, tenant, **alert_data(invoice))
    await audit(tx, "invoice.finalize", tenant.id, invoice.id)
    return invoice


async def void_invoice(tx: Transaction, invoice_id: str) -> Invoice:
    """It keeps its number. What it billed goes on the next invoice; to forgive that, issue a credit note."""
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status == "void":
        return invoice
    if invoice.status == "draft":
        raise ConflictError("This is a draft; delete it instead.")
    if await repository.credit_notes_of(tx, invoice):
        raise ConflictError(f"{invoice.number} has credit notes; issue another for the rest instead.")
    invoice = await repository.change_state(
        tx, invoice, status="void", voided_at=tx.now, amount_remaining=Amount(), payment_url=None
    )
    await release(tx, invoice)
    reversals = (Move(move.kind, -move.change, f"{invoice.number} void") for move in moves_of(invoice))
    await post(tx, invoice.tenant_id, *reversals)
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    await apply_funds(tx, invoice.tenant_id)
    await resume_if_settled(tx, invoice.tenant_id)
    await audit(tx, "invoice.void", invoice.tenant_id, invoice.id)
    return invoice


def moves_of(invoice: Invoice) -> Iterator[Move]:
    """Usage and promotional credit are in the ledger already, exactly. These add the rest of the total."""
    for kind in ("included_credit", "discount", "fee", "reservation", "minimum", "tax"):
        yield Move(
            kind, -Amount.sum(line.amount for line in invoice.lines if line.kind == kind), invoice.number
        )
    yield Move("rounding", -invoice.rounding, invoice.number)
