"""Alerts and suspensions for overdue invoices."""

from datetime import datetime, timedelta

from sqlalchemy import exists, select

from saltgate.billing.accounts.audit import audit_events
from saltgate.billing.accounts.repository import get_tenant_locked
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.invoices.repository import get_invoice_locked, is_overdue
from saltgate.billing.invoices.schemas import Invoice, InvoiceSummary
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.outbox.alerts import AlertType, raise_alert, was_raised

_AT_ONCE = 200


async def process_overdue(database: Database) -> None:
    """Alert and suspend once for each overdue invoice, so an operator can resume a tenant that still owes."""
    async with database.read() as tx:
        steps: dict[AlertType, int] = {"invoice.overdue": 0}
        if (days := (await get_settings(tx)).suspend_after_days_overdue) is not None:
            steps["tenant.suspended"] = days
        due = [(step, one.id) for step in steps for one in await _not_yet_alerted(tx, step, steps[step])]
    for step, invoice_id in due:
        async with throttled_write(database) as tx:
            await _escalate(tx, step, await get_invoice_locked(tx, invoice_id))


async def resume_if_settled(tx: Transaction, tenant_id: str) -> None:
    if (await get_tenant_locked(tx, tenant_id)).suspension_cause != "overdue":
        return
    theirs = invoices.c.tenant_id == tenant_id, invoices.c.status == "finalized"
    caused_it = was_raised("tenant.suspended", invoices.c.id)
    if not await tx.all(invoices, InvoiceSummary, *theirs, caused_it, limit=1):
        await set_suspended(tx, tenant_id, suspended=False)


async def suspend_again(tx: Transaction, invoice: Invoice, paid_at: datetime) -> None:
    """After a reversal has reopened an invoice, bring back the suspension that its payment had ended."""
    days = (await get_settings(tx)).suspend_after_days_overdue
    tenant = await get_tenant_locked(tx, invoice.tenant_id)
    if days is None or tenant.suspended_at:
        return
    late = invoices.c.id == invoice.id, is_overdue(tx.now - timedelta(days=days))
    if not await tx.first(invoices, InvoiceSummary, *late):
        return
    if not await tx.first(invoices, InvoiceSummary, *late, was_raised("tenant.suspended", invoices.c.id)):
        await _escalate(tx, "tenant.suspended", invoice)
    elif await _was_suspended_until(tx, tenant.id, paid_at):
        await raise_alert(tx, "tenant.suspended", new_id("again", tx.now), tenant, **alert_data(invoice))
        await set_suspended(tx, tenant.id, suspended=True, cause="overdue")
    else:
        return
    tx.warn("suspension", f"This suspends {tenant.name}, because {invoice.number} is overdue again.")


async def _was_suspended_until(tx: Transaction, tenant_id: str, moment: datetime) -> bool:
    """If not, an operator had resumed the tenant by then although it owed, and that decision stands."""
    resumed = matching(audit_events, tenant_id=tenant_id, action="tenant.resume")
    return bool(await tx.scalar_one(select(exists().where(*resumed, audit_events.c.created_at >= moment))))


def alert_data(invoice: Invoice) -> dict[str, object]:
    fields = "number", "total", "amount_remaining", "due_at"
    return {"invoice_id": invoice.id} | {name: getattr(invoice, name) for name in fields}


async def _not_yet_alerted(tx: Transaction, step: AlertType, days: int) -> list[InvoiceSummary]:
    late = is_overdue(tx.now - timedelta(days=days))
    return await tx.all(invoices, InvoiceSummary, late, ~was_raised(step, invoices.c.id), limit=_AT_ONCE)


async def _escalate(tx: Transaction, step: AlertType, invoice: Invoice) -> None:
    tenant = await get_tenant_locked(tx, invoice.tenant_id)
    is_open = invoice.status == "finalized"
    is_new = is_open and await raise_alert(tx, step, invoice.id, tenant, **alert_data(invoice))
    if is_new and step == "tenant.suspended" and not tenant.suspended_at:
        await set_suspended(tx, tenant.id, suspended=True, cause="overdue")
