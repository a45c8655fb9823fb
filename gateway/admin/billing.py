from litestar import Router, get, patch
from litestar.params import JSONBody

from billing.alerts import repository as alerts
from billing.alerts.schemas import Alert
from billing.outbox.repository import list_failing
from billing.outbox.schemas import Message
from billing.settings.schemas import BillingSettings, BillingSettingsChange
from billing.settings.service import get_settings, update_settings
from billing.store.transaction import Page
from gateway.admin.scope import Actor, TenantScope
from gateway.http.dependencies import InjectedPage, InjectedServices


@get("/billing")
async def get_billing_settings(services: InjectedServices) -> BillingSettings:
    async with services.database.read() as tx:
        return await get_settings(tx)


@patch("/billing")
async def update_billing_settings(
    services: InjectedServices, actor: Actor, data: JSONBody[BillingSettingsChange]
) -> BillingSettings:
    """Invoices that are finalized keep what they say."""
    async with services.change(actor) as tx:
        return await update_settings(tx, data)


@get("/alerts")
async def list_alerts(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[Alert]:
    async with services.database.read() as tx:
        return await alerts.list_alerts(tx, page, tenant_id=tenant_scope)


@get("/failing-deliveries")
async def list_failing_deliveries(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[Message]:
    """Work for Stripe or the alert URL whose last try failed. It is tried again at `due_at`."""
    async with services.database.read() as tx:
        return await list_failing(tx, page, tenant_id=tenant_scope)


router = Router(
    "/",
    route_handlers=[get_billing_settings, update_billing_settings, list_alerts, list_failing_deliveries],
    tags=["Billing"],
)
