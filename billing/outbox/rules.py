"""A tenant's alert rules, and the deliveries that are queued for them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Column, Index, Text, UniqueConstraint

from saltgate.billing.accounts.tables import tenant_table_of
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction, matching, values_of
from saltgate.billing.outbox.messages import enqueue

DeliveryStatus = Literal["queued", "delivered", "retrying", "failed"]

# Of the operator's alerts, only these types and these fields ever reach a tenant.
_EVENTS = {
    "invoice.finalized": "on_invoices",
    "invoice.overdue": "on_invoices",
    "tenant.suspended": "on_invoices",
    "payment.failed": "on_payment_problems",
    "payment.reversed": "on_payment_problems",
    "top_up.stopped": "on_payment_problems",
}
_EVENT_FIELDS = {
    *("tenant_name", "currency", "invoice_id", "number", "total", "amount_remaining", "due_at"),
    *("kind", "balance_change", "cause", "explanation"),
}


class AlertRule(Struct, frozen=True):
    """What a tenant wants to hear of, and where: at a webhook's `url`, or at its users' `emails`."""

    id: str
    tenant_id: str
    name: str
    url: str | None
    emails: list[str]
    low_balance: Amount | None
    monthly_spending: list[Amount]
    budget_percents: list[int]
    on_invoices: bool
    on_payment_problems: bool
    created_at: datetime


class Delivery(Struct, frozen=True):
    """One alert of a rule. `error` says why the last try failed. Mail is `delivered` once it is queued."""

    id: str
    tenant_id: str
    rule_id: str
    type: str
    data: dict[str, Any]
    status: DeliveryStatus
    error: str | None
    created_at: datetime
    tried_at: datetime | None


alert_rules = tenant_table_of("alert_rules", AlertRule, Column("encrypted_secret", Text), noun="alert rule")

# `rule_id` is no foreign key, so that deleting a rule can never fail an invoice that is alerting it.
deliveries = tenant_table_of(
    "alert_deliveries",
    Delivery,
    Column("occasion", Text, nullable=False),
    UniqueConstraint("rule_id", "occasion"),  # so that all workers together raise it once
    Index(None, "rule_id", "id"),  # a page of one rule's
    noun="delivery",
)


async def queue_delivery(
    tx: Transaction, rule: AlertRule, alert_type: str, occasion: str, data: Mapping[str, object]
) -> Delivery | None:
    """Queue an alert for a rule, unless it has had one for this `occasion`."""
    delivery = Delivery(
        new_id("dlv", tx.now), rule.tenant_id, rule.id, alert_type, dict(data), "queued", None, tx.now, None
    )
    if not await tx.add_new(deliveries, **values_of(delivery), occasion=occasion):
        return None
    await enqueue(tx, "tenant_alert", delivery.id, rule.tenant_id)
    return delivery


async def pass_on(
    tx: Transaction, tenant_id: str, alert_type: str, alert_id: str, data: Mapping[str, object]
) -> None:
    """Queue one of the operator's alerts for the tenant's rules that ask for it, if it is theirs to see."""
    if wish := _EVENTS.get(alert_type):
        shown = {name: value for name, value in data.items() if name in _EVENT_FIELDS}
        wanting = matching(alert_rules, tenant_id=tenant_id, **{wish: True})
        for rule in await tx.all(alert_rules, AlertRule, *wanting):
            await queue_delivery(tx, rule, alert_type, alert_id, shown)
