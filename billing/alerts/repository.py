import msgspec
from sqlalchemy import ColumnElement, exists

from billing.accounts.repository import of_tenant
from billing.accounts.schemas import Tenant
from billing.alerts.schemas import Alert, AlertType
from billing.alerts.tables import alerts
from billing.amounts import encode_amount
from billing.ids import new_id
from billing.outbox.repository import enqueue
from billing.store.transaction import Page, PageRequest, Transaction, skip_existing, values_of


async def raise_alert(
    tx: Transaction, alert_type: AlertType, occasion: str, tenant: Tenant, **data: object
) -> bool:
    """False if it was raised for this occasion before."""
    data = {"tenant_name": tenant.name, "currency": tenant.currency} | data
    plain = msgspec.to_builtins(data, enc_hook=encode_amount)
    alert = Alert(new_id("alert", tx.now), alert_type, tenant.id, plain, tx.now, None)
    if not await tx.connection.scalar(
        tx.upsert(alerts, skip_existing), values_of(alert) | {"occasion": occasion}
    ):
        return False
    await enqueue(tx, "alert", alert.id, tenant.id)
    return True


def was_raised(alert_type: AlertType, occasion: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(alerts.c.type == alert_type, alerts.c.occasion == occasion)


async def get_alert(tx: Transaction, alert_id: str) -> Alert:
    return await tx.get(alerts, Alert, alert_id)


async def mark_delivered(tx: Transaction, alert_id: str) -> None:
    await tx.connection.execute(alerts.update().where(alerts.c.id == alert_id).values(delivered_at=tx.now))


async def list_alerts(tx: Transaction, page: PageRequest, *, tenant_id: str | None = None) -> Page[Alert]:
    return await tx.page(alerts, Alert, page, *await of_tenant(tx, alerts, tenant_id))
