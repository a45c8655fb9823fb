"""What the mail of an alert rule says. Where Saltgate mails an alert unasked too, the letter is the same."""

from typing import cast

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.schemas import Button, Letter
from saltgate.billing.notices.alerts import alert_letter
from saltgate.billing.outbox.alerts import Alert, AlertType
from saltgate.billing.outbox.rules import AlertRule, Delivery


async def letter_of(tx: Transaction, rule: AlertRule, delivery: Delivery) -> Letter | None:
    """The letter, or `None` if the alert is no longer true."""
    tenant, data = await get_tenant(tx, rule.tenant_id), delivery.data

    def money(name: str) -> str:
        return money_text(Amount(data[name]), tenant.currency)

    match delivery.type:
        case "test":
            to_rules = Button("See the alerts", f"/tenants/{tenant.id}/alerts")
            return Letter(
                f"A test of the alert {rule.name}", [f"Alerts of {tenant.name} reach you."], to_rules
            )
        case "spending.threshold":
            return Letter(
                f"{tenant.name} has spent {money('threshold')} this month",
                [f"The alert {rule.name} asks for this mail. It limits nothing."],
                Button("See the usage", "/usage"),
                [("Month", data["month"]), ("Spent", money("spent"))],
            )
        case "payment.reversed":
            return Letter(
                f"A refund or dispute has changed the balance of {tenant.name}",
                [f"The balance has changed by {money('balance_change')}."],
                Button("See the payments", "/payments"),
            )
    alert = Alert(delivery.id, cast("AlertType", delivery.type), tenant.id, data, delivery.created_at, None)
    return await alert_letter(tx, alert, tenant)
