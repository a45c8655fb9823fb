"""What a tenant owes, and how its balance, its unpaid invoices and its next invoice add up to that."""

from datetime import datetime

from msgspec import Struct

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.drafts import preview_invoice
from saltgate.billing.invoices.funds import Funds
from saltgate.billing.invoices.promotions import list_promotions
from saltgate.billing.invoices.repository import billed_so_far
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.tables import invoices


class OpenInvoice(Struct, frozen=True):
    id: str
    number: str
    total: Amount
    amount_remaining: Amount
    due_at: datetime


class AmountOwed(Struct, frozen=True, kw_only=True):
    """What a tenant would owe if all were invoiced now. A negative `total` is money that it has left.

    `total` = `unpaid` + `not_yet_invoiced` - `funds` = `not_in_balance` + `promotional_credit` - `balance`.

    `unpaid` is what remains of `invoices`, and is all that has been asked for; `overdue` is a part of it.
    `not_yet_invoiced` is the total of the next invoice so far, and of any `drafts`. `funds` is money that no
    invoice has taken, and is negative after a refund or dispute of money that one had. `not_in_balance` is
    the fees, discounts, tax and rounding that only an invoice enters.
    """

    tenant_id: str
    currency: str
    total: Amount
    unpaid: Amount
    overdue: Amount
    not_yet_invoiced: Amount
    drafts: Amount
    funds: Amount
    balance: Amount
    promotional_credit: Amount
    not_in_balance: Amount
    invoices: list[OpenInvoice]


async def amount_owed(tx: Transaction, tenant_id: str) -> AmountOwed:
    """`tx` should be a snapshot, or usage that is recorded meanwhile is in only some of the figures."""
    tenant, theirs = await get_tenant(tx, tenant_id), invoices.c.tenant_id == tenant_id
    open_invoices = (await tx.all(invoices, OpenInvoice, theirs, invoices.c.status == "finalized"))[::-1]
    drafts = await tx.all(invoices, Invoice, theirs, invoices.c.status == "draft")
    coming = [*drafts, await preview_invoice(tx, tenant_id)]
    unpaid = Amount.sum(one.amount_remaining for one in open_invoices)
    not_yet_invoiced = Amount.sum(one.total for one in coming)
    funds = (await Funds.read(tx, tenant_id, await billed_so_far(tx, tenant_id))).amount
    return AmountOwed(
        tenant_id=tenant.id,
        currency=tenant.currency,
        total=unpaid + not_yet_invoiced - funds,
        unpaid=unpaid,
        overdue=Amount.sum(one.amount_remaining for one in open_invoices if one.due_at <= tx.now),
        not_yet_invoiced=not_yet_invoiced,
        drafts=Amount.sum(one.total for one in drafts),
        funds=funds,
        balance=tenant.balance,
        promotional_credit=Amount.sum(one.remaining for one in await list_promotions(tx, tenant_id)),
        not_in_balance=not_yet_invoiced - Amount.sum(one.paid_usage - one.drafted_credit for one in coming),
        invoices=open_invoices,
    )
