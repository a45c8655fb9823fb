"""Finalizing and voiding: the two steps at which an invoice reaches the ledger."""

from collections.abc import Iterator
from datetime import timedelta

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import add_tax_covered, get_tenant_locked
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.drafted_credit import update_drafted_credit
from saltgate.billing.invoices.drafts import release
from saltgate.billing.invoices.funds import net_settlements, standing_notes
from saltgate.billing.invoices.overdue import alert_data, resume_if_settled
from saltgate.billing.invoices.review import drift_of
from saltgate.billing.invoices.schemas import Billed, Invoice, WaitsFor
from saltgate.billing.invoices.settlements import apply_funds, with_first_settlements
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.schemas import INVOICED_KINDS, NewEntry
from saltgate.billing.ledger.service import post
from saltgate.billing.outbox.alerts import raise_alert
from saltgate.billing.outbox.messages import enqueue, notify

_LACKING: dict[WaitsFor, tuple[str, str]] = {
    "charges": ("zero_total", "This invoice has nothing to pay, but takes a number all the same."),
    "seller": ("no_seller", "This invoice names no seller, and none can be added once it is issued."),
}


async def finalize_invoice(
    tx: Transaction, invoice_id: str, *, revision: int | None = None, as_drafted: bool = False
) -> Invoice:
    """Issue a draft just as it is stored. Doing it again changes nothing.

    It is refused if it is not at the `revision` that was reviewed, or is out of date. With `as_drafted`,
    old names, addresses and tax only raise warnings.
    """
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status == "void":
        raise ConflictError(f"{invoice.number} is void.")
    if revision not in (None, invoice.revision):
        raise ConflictError("This draft has been changed since you reviewed it. Look at it again.")
    if invoice.status != "draft":
        tx.warn("already_done", f"It was issued before, as {invoice.number}. Nothing has changed.")
        return invoice
    await get_tenant_locked(tx, invoice.tenant_id)
    drift = await drift_of(tx, invoice)
    if drift.balance or (drift.terms and not as_drafted):
        changes = " ".join(drift.terms + drift.balance)
        other_way = "" if drift.balance else ", or finalize it as drafted"
        raise ConflictError(f"This draft is out of date. {changes} Refresh it{other_way}.")
    for change in drift.terms:
        tx.warn("out_of_date", f"{change} The invoice keeps what was drafted.")
    for missing in invoice.lacks:
        tx.warn(*_LACKING[missing])
    issued = await issue(tx, invoice)
    await update_drafted_credit(tx, invoice.tenant_id)
    if not drift.paid_since:
        return issued
    paid = money_text(drift.paid_since, invoice.currency)
    tx.warn("paid_since", f"{paid} of it is paid at once, from money that has come since it was drafted.")
    await apply_funds(tx, invoice.tenant_id)
    return await repository.get_invoice(tx, invoice.id)


async def issue(tx: Transaction, invoice: Invoice) -> Invoice:
    """Number a draft and enter it in the ledger. The caller holds `lock_invoicing`."""
    tenant, settings = await get_tenant_locked(tx, invoice.tenant_id), await get_settings(tx)
    number = await repository.next_number(tx, "invoice", settings.invoice_prefix)
    invoice = replace(invoice, number=number, finalized_at=tx.now, waits_for=None)
    invoice = await with_first_settlements(tx, invoice)
    if invoice.amount_due:
        invoice = replace(invoice, status="finalized", due_at=tx.now + timedelta(days=settings.days_to_pay))
        await enqueue(tx, "stripe_invoice", invoice.id, tenant.id)
    else:
        invoice = replace(invoice, status="paid", paid_at=tx.now)
    await tx.save(invoices, invoice)
    await post(tx, tenant.id, *ledger_entries_of(invoice))
    await add_tax_covered(tx, tenant.id, invoice.paid_usage)
    if invoice.total < Amount():
        await apply_funds(tx, tenant.id)
    await raise_alert(tx, "invoice.finalized", invoice.id, tenant, **alert_data(invoice))
    await audit(tx, "invoice.finalize", tenant.id, invoice.id, Billed.of(invoice))
    return invoice


async def void_invoice(tx: Transaction, invoice_id: str) -> Invoice:
    """Reverse an invoice, which keeps its number. What it billed goes on the next one."""
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status == "void":
        tx.warn("already_done", f"{invoice.number} was void already. Nothing has changed.")
        return invoice
    if invoice.status == "draft":
        raise ConflictError("This is a draft; delete it instead.")
    if standing_notes(await repository.credit_notes_of(tx, invoice)):
        raise ConflictError(f"{invoice.number} has credit notes; issue another for the rest instead.")
    returned = [one.undone(tx.now) for one in net_settlements(invoice.settlements)]
    invoice = await repository.change_state(
        tx,
        invoice,
        status="void",
        voided_at=tx.now,
        amount_remaining=Amount(),
        payment_url=None,
        settlements=[*invoice.settlements, *returned],
        settled_as=None,
    )
    await release(tx, invoice)
    reference = f"{invoice.number} void"
    reversals = (NewEntry(entry.kind, -entry.change, reference) for entry in ledger_entries_of(invoice))
    await post(tx, invoice.tenant_id, *reversals)
    await add_tax_covered(tx, invoice.tenant_id, -invoice.paid_usage)
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    await apply_funds(tx, invoice.tenant_id)
    await resume_if_settled(tx, invoice.tenant_id)
    await notify(tx, invoice.id, invoice.tenant_id)
    await audit(tx, "invoice.void", invoice.tenant_id, invoice.id, Billed.of(invoice))
    return invoice


def ledger_entries_of(invoice: Invoice) -> Iterator[NewEntry]:
    """The entries for an invoice's total, but for usage and promotional credit, which are entered already."""
    for kind in INVOICED_KINDS:
        billed = Amount.sum(line.amount for line in invoice.lines if line.kind == kind)
        yield NewEntry(kind, -billed, invoice.number)
    yield NewEntry("rounding", -invoice.rounding, invoice.number)
