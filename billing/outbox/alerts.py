"""Events that an operator wants to hear of at once, kept in a list and queued for a webhook."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Column, ColumnElement, ForeignKey, Index, Text, UniqueConstraint, exists

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, values_of
from saltgate.billing.outbox.messages import enqueue, notify
from saltgate.billing.outbox.rules import pass_on

AlertType = Literal[
    "budget.threshold",
    "balance.low",
    "spending.threshold",  # only for a tenant's own rules
    "invoice.finalized",
    "invoice.waiting",
    "invoice.overdue",
    "tenant.suspended",
    "payment.failed",
    "payment.reversed",
    "top_up.stopped",
    "member.down",
    "member.up",
    "model.down",
    "model.up",
    "model.load_failed",
]


class Alert(Struct, frozen=True):
    id: str
    type: AlertType
    tenant_id: str | None
    data: dict[str, Any]
    created_at: datetime
    delivered_at: datetime | None


alerts = table_of(
    "alerts",
    Alert,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Index(None, "tenant_id", "id"),  # a page of the alerts about one tenant
    Column("occasion", Text, nullable=False),
    UniqueConstraint("type", "occasion"),  # so that all replicas together raise it once
    noun="alert",
)


async def raise_alert(
    tx: Transaction, alert_type: AlertType, occasion: str, tenant: Tenant, **data: object
) -> bool:
    """Store an alert and queue its webhook and mail. Return false if this `occasion` has had one."""
    data = {"tenant_name": tenant.name, "currency": tenant.currency} | data
    alert = Alert(new_id("alert", tx.now), alert_type, tenant.id, data, tx.now, None)
    if is_new := await tx.add_new(alerts, **values_of(alert), occasion=occasion):
        await enqueue(tx, "alert", alert.id, tenant.id)
        await notify(tx, alert.id, tenant.id)
        await pass_on(tx, tenant.id, alert_type, alert.id, data)
    return is_new


async def raise_server_alert(tx: Transaction, alert_type: AlertType, **data: object) -> None:
    """Store an alert that is about no tenant, and queue its webhook."""
    alert = Alert(new_id("alert", tx.now), alert_type, None, data, tx.now, None)
    await tx.add(alerts, alert, occasion=alert.id)
    await enqueue(tx, "alert", alert.id, None)


def was_raised(alert_type: AlertType, occasion: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(alerts.c.type == alert_type, alerts.c.occasion == occasion)


async def list_alerts(tx: Transaction, page: PageRequest, *, tenant_id: str | None = None) -> Page[Alert]:
    return await tx.page(alerts, Alert, page, *await of_tenant(tx, alerts, tenant_id))
