from litestar import Router, get, patch
from litestar.params import JSONBody

from saltgate.billing.accounts.settings import BillingSettings, BillingSettingsChange, get_settings
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.outbox import alerts
from saltgate.billing.outbox.alerts import Alert
from saltgate.billing.outbox.messages import OutboxMessage, list_failing
from saltgate.gateway.admin.scope import Db, TenantScope
from saltgate.gateway.http.dependencies import InjectedPage


@get("/billing")
async def get_billing_settings(db: Db) -> BillingSettings:
    return await db.read(get_settings)


@patch("/billing")
async def update_billing_settings(db: Db, data: JSONBody[BillingSettingsChange]) -> BillingSettings:
    """Change the settings. Finalized invoices keep what they say, and a `timezone` starts next month."""
    return await db.change(update_settings, data)


@get("/alerts")
async def list_alerts(db: Db, page: InjectedPage, tenant_scope: TenantScope) -> Page[Alert]:
    return await db.read(alerts.list_alerts, page, tenant_id=tenant_scope)


@get("/failing-deliveries")
async def list_failing_deliveries(
    db: Db, page: InjectedPage, tenant_scope: TenantScope
) -> Page[OutboxMessage]:
    """Work for Stripe, the mail server or a webhook whose last try failed. It is tried again at `due_at`."""
    return await db.read(list_failing, page, tenant_id=tenant_scope)


router = Router(
    "/",
    route_handlers=[get_billing_settings, update_billing_settings, list_alerts, list_failing_deliveries],
    tags=["Billing"],
)
