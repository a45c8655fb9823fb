from datetime import timedelta

from billing.accounts.repository import get_tenant_locked
from billing.accounts.tenants import set_suspended
from billing.alerts.repository import raise_alert, was_raised
from billing.alerts.schemas import AlertType
from billing.invoices.repository import get_invoice_locked, is_overdue
from billing.invoices.schemas import Billed, Invoice
from billing.invoices.tables import invoices
from billing.settings.service import get_settings
from billing.store.database import Database
from billing.store.transaction import Transaction

_AT_ONCE = 200


async def chase_overdue(database: Database) -> None:
    """Each invoice raises one alert and suspends once, so an operator can resume a tenant that still owes."""
    async with database.read() as tx:
        steps: dict[AlertType, int] = {"invoice.overdue": 0}
        if (days := (await get_settings(tx)).suspend_after_days_overdue) is not None:
            steps["tenant.suspended"] = days
        due = [(step, one.id) for step in steps for one in await _unchased(tx, step, steps[step])]
    for step, invoice_id in due:
        async with database.write() as tx:
            await _chase(tx, step, await get_invoice_locked(tx, invoice_id))


async def resume_if_settled(tx: Transaction, tenant_id: str) -> None:
    if (await get_tenant_locked(tx, tenant_id)).suspension_cause != "overdue":
        return
    theirs = invoices.c.tenant_id == tenant_id, invoices.c.status == "finalized"
    if not await tx.all(invoices, Billed, *theirs, was_raised("tenant.suspended", invoices.c.id), limit=1):
        await set_suspended(tx, tenant_id, suspended=False)


def alert_data(invoice: Invoice) -> dict[str, object]:
    fields = "number", "total", "amount_remaining", "due_at"
    return {"invoice_id": invoice.id} | {name: getattr(invoice, name) for name in fields}


async def _unchased(tx: Transaction, step: AlertType, days: int) -> list[Billed]:
    late = is_overdue(tx.now - timedelta(days=days))
    return await tx.all(invoices, Billed, late, ~was_raised(step, invoices.c.id), limit=_AT_ONCE)


async def _chase(tx: Transaction, step: AlertType, invoice: Invoice) -> None:
    tenant = await get_tenant_locked(tx, invoice.tenant_id)
    is_new = invoice.status == "finalized" and await raise_alert(
        tx, step, invoice.id, tenant, **alert_data(invoice)
    )
    if is_new and step == "tenant.suspended" and not tenant.suspended_at:
        await set_suspended(tx, tenant.id, suspended=True, cause="overdue")
