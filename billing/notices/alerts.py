"""What a tenant is told of an alert."""

from collections.abc import Awaitable, Callable

from saltgate.billing.accounts.schemas import ApiKey, Tenant
from saltgate.billing.accounts.tables import api_keys
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.mail.schemas import Button, Letter
from saltgate.billing.notices.money import invoice_letter, overdue_letter
from saltgate.billing.outbox.alerts import Alert, AlertType


async def alert_letter(tx: Transaction, alert: Alert, tenant: Tenant) -> Letter | None:
    """`None` for an alert that is only the operator's business, or is no longer true."""
    write = _WRITERS.get(alert.type)
    return await write(tx, alert, tenant) if write else None


async def _budget(tx: Transaction, alert: Alert, tenant: Tenant) -> Letter:
    data = alert.data
    key = await tx.first(api_keys, ApiKey, api_keys.c.id == data["key_id"]) if data.get("key_id") else None
    facts = {
        "Key": key and key.name,
        "Model": data.get("model"),
        "Period": {"daily": data.get("day"), "monthly": data.get("month")}.get(data["period"]),
        "Budget": _money(alert, "budget"),
        "Spent": _money(alert, "spent"),
    }
    return Letter(
        f"{tenant.name} has used {data['percent']}% of a {data['period']} budget",
        ["Once a budget is spent, the requests that it covers are refused."],
        Button("See the usage", "/usage"),
        [(label, value) for label, value in facts.items() if value],
    )


async def _low_balance(_tx: Transaction, alert: Alert, tenant: Tenant) -> Letter:
    return Letter(
        f"The credit of {tenant.name} is running low",
        ["Once nothing is left to spend, requests are refused."],
        _to_balance(tenant),
        [("Left to spend", _money(alert, "left"))],
    )


async def _invoice(tx: Transaction, alert: Alert, _tenant: Tenant) -> Letter | None:
    invoice = await get_invoice(tx, alert.data["invoice_id"])
    return None if invoice.status == "void" else invoice_letter(invoice)


async def _overdue(tx: Transaction, alert: Alert, tenant: Tenant) -> Letter | None:
    invoice = await get_invoice(tx, alert.data["invoice_id"])
    suspends = alert.type == "tenant.suspended"
    if invoice.status != "finalized" or (suspends and tenant.suspension_cause != "overdue"):
        return None
    return overdue_letter(invoice, tenant, suspends=suspends)


async def _failed_payment(_tx: Transaction, alert: Alert, tenant: Tenant) -> Letter:
    data = alert.data
    facts = [("Reason", data["reason"])] if data.get("reason") else []
    if "invoice_id" not in data:
        text = f"A top-up of {tenant.name} could not be paid, so nothing was added to its balance."
        return Letter("A top-up has failed", [text], _to_balance(tenant), facts)
    return Letter(
        f"The payment of {data['number']} has failed",
        ["It is still to be paid. Check the payment method, or pay it in another way."],
        Button("Open the invoice", f"/invoices/{data['invoice_id']}"),
        [("To pay", _money(alert, "amount_remaining")), *facts],
    )


async def _top_up_stopped(_tx: Transaction, alert: Alert, tenant: Tenant) -> Letter:
    subject = f"Automatic top-up has stopped for {tenant.name}"
    return Letter(subject, [alert.data["explanation"]], _to_balance(tenant))


def _money(alert: Alert, name: str) -> str:
    return money_text(Amount(alert.data[name]), alert.data["currency"])


def _to_balance(tenant: Tenant) -> Button:
    return Button("See the balance", f"/tenants/{tenant.id}/balance")


_WRITERS: dict[AlertType, Callable[[Transaction, Alert, Tenant], Awaitable[Letter | None]]] = {
    "budget.threshold": _budget,
    "balance.low": _low_balance,
    "invoice.finalized": _invoice,
    "invoice.overdue": _overdue,
    "tenant.suspended": _overdue,
    "payment.failed": _failed_payment,
    "top_up.stopped": _top_up_stopped,
}
