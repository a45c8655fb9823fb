"""A month's draft is issued by itself, unless it has no seller or nothing to pay. Then it waits."""

from collections import Counter

from sqlalchemy import func, select

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.issuing import issue
from saltgate.billing.invoices.schemas import Invoice, InvoiceSummary, WaitsFor
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.outbox.alerts import raise_alert


async def issue_or_hold(tx: Transaction, draft: Invoice) -> WaitsFor | None:
    """Issue a draft that is up to date, or return what it waits for. The caller holds `lock_invoicing`."""
    if not (missing := draft.lacks):
        await issue(tx, draft)
        return None
    tenant, waits_for = await get_tenant(tx, draft.tenant_id), missing[0]
    data = {"invoice_id": draft.id, "total": draft.total, "waits_for": waits_for}
    await raise_alert(tx, "invoice.waiting", f"{draft.id} {waits_for}", tenant, **data)
    await repository.change_state(tx, draft, waits_for=waits_for)
    return waits_for


async def waiting_for_seller(tx: Transaction) -> list[str]:
    """The ids of the drafts that lack only a seller, oldest first."""
    waiting = await tx.all(invoices, InvoiceSummary, *matching(invoices, status="draft", waits_for="seller"))
    return [one.id for one in sorted(waiting, key=lambda one: (one.period_end, one.id))]


async def count_drafts(tx: Transaction, tenant_id: str | None = None) -> Counter[WaitsFor | None]:
    """How many drafts wait for what. `None` counts those that wait for the operator."""
    drafts = matching(invoices, status="draft", tenant_id=tenant_id)
    query = select(invoices.c.waits_for, func.count()).where(*drafts).group_by(invoices.c.waits_for)
    return Counter(dict((await tx.connection.execute(query)).tuples().all()))
