import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from billing.accounts.repository import close_epoch, get_tenant
from billing.accounts.schemas import Tenant
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_time
from billing.ids import new_id
from billing.invoices import repository
from billing.invoices.charges import Charges, Facts, charges_for
from billing.invoices.funds import Funds
from billing.invoices.months import Month
from billing.invoices.schemas import Billed, Invoice, NewInvoice
from billing.invoices.tables import invoices
from billing.ledger.books import lock_books
from billing.metering.rollups import round_down
from billing.metering.uninvoiced import Uninvoiced, release_usage
from billing.plans.repository import subscriptions_of
from billing.promotions.repository import add_draws, delete_draws, undrawn_promotions
from billing.promotions.service import expire_promotions
from billing.settings.schemas import BillingSettings, Party
from billing.settings.service import get_settings
from billing.store.transaction import Transaction


async def preview_invoice(tx: Transaction, tenant_id: str) -> Invoice:
    """What a draft would hold now."""
    invoice, _ = await _work_out(tx, Uninvoiced(tenant_id), await repository.billed_so_far(tx, tenant_id))
    return replace(invoice, id="preview", status="preview")


async def draft_invoice(tx: Transaction, new: NewInvoice) -> Invoice:
    """If nothing is new since the last draft, that draft is the answer."""
    until = new.until and round_down(checked_time(new.until, "until"))
    if until and until > tx.now:
        raise InvalidInputError(
            "'until' must not be in the future; leave it out for all so far.", param="until"
        )
    await lock_books(tx, new.tenant_id)
    await close_epoch(tx, new.tenant_id)
    if invoice := await draft_closed_epochs(tx, new.tenant_id, until):
        return invoice
    for billed in await repository.billed_so_far(tx, new.tenant_id):
        if billed.status == "draft" and billed.period_end <= (until or billed.period_end):
            return await repository.get_invoice(tx, billed.id)
    before = f" before {until:%FT%RZ}" if until else ""
    raise ConflictError(f"There is nothing to invoice: this tenant has no new usage or fees{before}.")


async def draft_closed_epochs(tx: Transaction, tenant_id: str, until: datetime | None) -> Invoice | None:
    """The caller has locked the tenant's books. `None` if there is nothing to put on it."""
    usage = await Uninvoiced.closed(tx, tenant_id, until)
    billed = await repository.billed_so_far(tx, tenant_id)
    invoice, charges = await _work_out(tx, usage, billed)
    if not invoice.lines and not _has_news_of_money(invoice, billed):
        return None
    await tx.add(invoices, invoice, accruals=charges.accruals)
    await usage.claim(tx, invoice.id)
    await add_draws(tx, invoice.id, charges.draws)
    await audit(tx, "invoice.draft", tenant_id, invoice.id)
    return invoice


def _has_news_of_money(invoice: Invoice, billed: Sequence[Billed]) -> bool:
    """A statement's movements, or a debt from a refund or dispute that no other draft will ask for."""
    if invoice.statement:
        return bool(invoice.statement.movements)
    return bool(invoice.amount_due) and all(one.status != "draft" for one in billed)


async def discard_draft(tx: Transaction, invoice_id: str) -> None:
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status != "draft":
        raise ConflictError(f"{invoice.number} is no draft, so it stays; void it or issue a credit note.")
    await repository.delete_draft(tx, invoice.id)
    await release(tx, invoice)
    await audit(tx, "invoice.discard", invoice.tenant_id, invoice.id)


async def release(tx: Transaction, invoice: Invoice) -> None:
    """Leave its usage and promotional credit to the next invoice."""
    await release_usage(tx, invoice.tenant_id, invoice.id)
    await delete_draws(tx, invoice.tenant_id, invoice.id)
    await expire_promotions(tx, invoice.tenant_id)


async def brought_up_to_date(
    tx: Transaction, invoice: Invoice, tenant: Tenant, settings: BillingSettings, billed: Sequence[Billed]
) -> Invoice:
    """With today's names, addresses and funds. Its lines stay."""
    others = [one for one in billed if one.id != invoice.id]
    invoice = replace(
        invoice,
        seller=settings.seller,
        buyer=Party(tenant.legal_name or tenant.name, tenant.address, tenant.email, tenant.tax_id),
        note=settings.note,
    )
    funds = await Funds.read(tx, tenant.id, others)
    return funds.applied_to(invoice, tenant, _billed_until(tenant, others, invoice.period_end))


async def _work_out(tx: Transaction, usage: Uninvoiced, billed: Sequence[Billed]) -> tuple[Invoice, Charges]:
    tenant = await get_tenant(tx, usage.tenant_id)
    facts = Facts(
        tenant=tenant,
        settings=await get_settings(tx),
        until=usage.until or tx.now,
        usage=await usage.read(tx),
        undrawn=await undrawn_promotions(tx, tenant.id),
        subscriptions=await subscriptions_of(tx, tenant.id),
        billed=billed,
    )
    charges = await asyncio.to_thread(charges_for, facts)  # a busy month's would stall streams
    invoice = await brought_up_to_date(tx, _new_draft(facts, charges, tx.now), tenant, facts.settings, billed)
    return replace(invoice, period_start=_period_start(invoice, facts)), charges


def _new_draft(facts: Facts, charges: Charges, now: datetime) -> Invoice:
    def sum_of(*kinds: str) -> Amount:
        return Amount.sum(line.amount for line in charges.lines if line.kind in kinds)

    total = Amount.sum(line.amount for line in charges.lines)
    return Invoice(
        id=new_id("inv", now),
        tenant_id=facts.tenant.id,
        status="draft",
        currency=facts.tenant.currency,
        timezone=facts.settings.timezone,
        period_start=facts.until,
        period_end=facts.until,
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


def _period_start(invoice: Invoice, facts: Facts) -> datetime:
    """Where the last invoice ended, without the months in which nothing happened."""
    movements = invoice.statement.movements if invoice.statement else []
    first = min([facts.until, *(line.period_start for line in invoice.lines), *(one.at for one in movements)])
    billed_until = _billed_until(facts.tenant, facts.billed, facts.until)
    if billed_until >= facts.until:
        return first  # all of it is late
    return max(
        billed_until,
        Month.containing(min(first, facts.until - timedelta.resolution), facts.settings.zone).start,
    )


def _billed_until(tenant: Tenant, billed: Sequence[Billed], at_most: datetime) -> datetime:
    ends = (one.period_end for one in billed if one.period_end <= at_most)
    return max(ends, default=round_down(tenant.created_at))
