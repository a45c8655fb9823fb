"""Previewing, drafting and discarding invoices."""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import close_epoch
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_time
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.charges import ChargeInputs, Charges, charges_for
from saltgate.billing.invoices.coverage import Coverage
from saltgate.billing.invoices.drafted_credit import update_drafted_credit
from saltgate.billing.invoices.inputs import read_inputs
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.promotions import expire_promotions
from saltgate.billing.invoices.review import addressed, refresh_draft, with_funds
from saltgate.billing.invoices.schemas import Billed, Invoice, InvoiceSummary, NewInvoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.promotions import add_draws, delete_draws
from saltgate.billing.metering.uninvoiced import Uninvoiced, release_usage


async def preview_invoice(tx: Transaction, tenant_id: str) -> Invoice:
    """What a draft would hold now."""
    billed = await repository.billed_so_far(tx, tenant_id)
    invoice, _ = await _compute_draft(tx, Uninvoiced(tenant_id), billed)
    return replace(invoice, id="preview", status="preview")


async def draft_invoice(tx: Transaction, new: NewInvoice) -> Invoice:
    """Draft an invoice of what is unbilled. If nothing is new since the last draft, refresh that one."""
    until = new.until and round_down(checked_time(new.until, "until"))
    if until and until > tx.now:
        raise InvalidInputError.of("until", "must not be in the future; leave it out for all so far.")
    await lock_invoicing(tx, new.tenant_id)
    await close_epoch(tx, new.tenant_id)
    if invoice := await draft_closed_epochs(tx, new.tenant_id, until):
        return invoice
    for billed in await repository.billed_so_far(tx, new.tenant_id):
        if billed.status == "draft" and billed.period_end <= (until or billed.period_end):
            tx.warn("nothing_new", "Nothing is new, so no draft was made. This is the latest one.")
            return await refresh_draft(tx, billed.id)
    before = f" before {until:%FT%RZ}" if until else ""
    raise ConflictError(f"There is nothing to invoice: this tenant has no new usage or fees{before}.")


async def draft_closed_epochs(
    tx: Transaction, tenant_id: str, until: datetime | None, *, closes_month: bool = False
) -> Invoice | None:
    """Draft an invoice of closed epochs, or `None` if it is empty. The caller holds `lock_invoicing`.

    One that `closes_month` takes over earlier months' drafts that have nothing to pay, so none pile up.
    """
    usage = await Uninvoiced.closed(tx, tenant_id, until)
    billed = await repository.billed_so_far(tx, tenant_id)
    invoice, charges = await _compute_draft(tx, usage, billed)
    if not invoice.lines and not _has_balance_to_report(invoice, billed):
        return None
    if closes_month and (idle := [one for one in billed if one.waits_for == "charges"]):
        for one in idle:
            await _discard(tx, await repository.get_invoice(tx, one.id))
        return await draft_closed_epochs(tx, tenant_id, until)
    await tx.add(invoices, invoice, accruals=charges.accruals)
    await usage.claim(tx, invoice.id)
    await add_draws(tx, invoice.id, charges.draws)
    await audit(tx, "invoice.draft", tenant_id, invoice.id, Billed.of(invoice))
    return invoice


def _has_balance_to_report(invoice: Invoice, billed: Sequence[InvoiceSummary]) -> bool:
    """Whether it has a statement's movements, or a debt from a reversal that no other draft asks for."""
    if invoice.statement:
        return bool(invoice.statement.movements)
    return bool(invoice.amount_due) and all(
        one.status != "draft" or one.waits_for == "charges" for one in billed
    )


async def discard_draft(tx: Transaction, invoice_id: str) -> None:
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status != "draft":
        raise ConflictError(f"{invoice.number} is no draft, so it stays; void it or issue a credit note.")
    await _discard(tx, invoice)
    await update_drafted_credit(tx, invoice.tenant_id)


async def _discard(tx: Transaction, invoice: Invoice) -> None:
    await tx.delete(invoices, invoices.c.id == invoice.id)
    await release(tx, invoice)
    await audit(tx, "invoice.discard", invoice.tenant_id, invoice.id, Billed.of(invoice), name="Draft")


async def release(tx: Transaction, invoice: Invoice) -> None:
    """Free the invoice's usage and promotional credit for the next invoice."""
    await release_usage(tx, invoice.tenant_id, invoice.id)
    await delete_draws(tx, invoice.tenant_id, invoice.id)
    await expire_promotions(tx, invoice.tenant_id)


async def _compute_draft(
    tx: Transaction, usage: Uninvoiced, billed: Sequence[InvoiceSummary]
) -> tuple[Invoice, Charges]:
    inputs = await read_inputs(tx, usage, billed)
    charges = await asyncio.to_thread(charges_for, inputs)  # a busy month's would stall streams
    coverage = Coverage(inputs.tenant, inputs.calendar, billed, inputs.until)
    start = coverage.start_for(charges.lines)
    draft = addressed(_new_draft(inputs, charges, tx.now), inputs.tenant, inputs.settings)
    # A statement also has the movements of months in which nothing was billed.
    draft = replace(draft, period_start=min(start, coverage.last_end(inputs.until)))
    draft = await with_funds(tx, draft, inputs.tenant, billed)
    if draft.statement and draft.statement.movements:
        start = min(start, coverage.start_before(draft.statement.movements[0].at))
    return replace(draft, period_start=start), charges


def _new_draft(inputs: ChargeInputs, charges: Charges, now: datetime) -> Invoice:
    def sum_of(*kinds: str) -> Amount:
        return Amount.sum(line.amount for line in charges.lines if line.kind in kinds)

    total = Amount.sum(line.amount for line in charges.lines)
    return Invoice(
        id=new_id("inv", now),
        tenant_id=inputs.tenant.id,
        status="draft",
        currency=inputs.tenant.currency,
        timezone=inputs.calendar.month_of(inputs.until - timedelta.resolution).timezone,
        period_start=inputs.until,
        period_end=inputs.until,
        lines=charges.lines,
        subtotal=total - sum_of("tax"),
        tax=sum_of("tax"),
        total=total,
        usage_cost=charges.usage_cost,
        promotion_used=charges.promotion_used,
        rounding=sum_of("usage", "promotion") - (charges.usage_cost - charges.promotion_used),
        cache_savings=charges.cache_savings,
        created_at=now,
    )
