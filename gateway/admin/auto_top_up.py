"""Automatic top-up. Only a tenant's management key can change it; the operator can see it and stop it."""

from litestar import Router, delete, get, post, put
from litestar.params import FromPath, JSONBody

from saltgate.billing.payments.automatic import service
from saltgate.billing.payments.automatic.schemas import AutoTopUp, CardPage, NewCard, Terms
from saltgate.billing.payments.automatic.service import Stop
from saltgate.gateway.admin.scope import PATH_SCOPE, Actor, Db, OneTenant
from saltgate.gateway.http.access import NEEDS_MANAGEMENT_KEY, OPEN_WHEN_OVERDUE
from saltgate.gateway.http.dependencies import InjectedServices


@get("/auto-top-up", opt=OPEN_WHEN_OVERDUE)
async def get_auto_top_up(db: Db, tenant_scope: OneTenant) -> AutoTopUp:
    return await db.read(service.get_auto_top_up, tenant_scope)


@put("/auto-top-up")
async def turn_on_auto_top_up(
    services: InjectedServices, db: Db, tenant_scope: OneTenant, data: JSONBody[Terms]
) -> AutoTopUp:
    """Turn it on, change it or resume it. It needs a saved card."""
    return await db.change(services.billing_jobs.payments.turn_on_auto_top_up, tenant_scope, data)


@delete("/auto-top-up", status_code=200, opt=OPEN_WHEN_OVERDUE)
async def turn_off_auto_top_up(db: Db, tenant_scope: OneTenant) -> AutoTopUp:
    return await db.change(service.turn_off, tenant_scope)


@post("/card")
async def start_saving_card(
    services: InjectedServices, actor: Actor, tenant_scope: OneTenant, data: JSONBody[NewCard]
) -> CardPage:
    """Get a page at Stripe on which to save a card, in place of any other."""
    return await services.billing_jobs.payments.start_saving_card(tenant_scope, data, actor)


@delete("/card", status_code=200, opt=OPEN_WHEN_OVERDUE)
async def remove_card(db: Db, tenant_scope: OneTenant) -> AutoTopUp:
    """Remove the card here and at Stripe, which stops automatic top-up."""
    return await db.change(service.remove_card, tenant_scope)


@post("/auto-top-up/stop", status_code=200)
async def stop_auto_top_up(db: Db, tenant_id: FromPath[str], data: JSONBody[Stop | None] = None) -> AutoTopUp:
    """Stop charging a tenant's card. Only the tenant can resume."""
    return await db.change(service.stop_by_operator, tenant_id, data or Stop())


_changes = Router(
    "/",
    route_handlers=[turn_on_auto_top_up, turn_off_auto_top_up, start_saving_card, remove_card],
    opt=NEEDS_MANAGEMENT_KEY,
)
account_router = Router("/", route_handlers=[get_auto_top_up, _changes])
operator_router = Router(
    "/tenants/{tenant_id:str}", route_handlers=[get_auto_top_up, stop_auto_top_up], dependencies=PATH_SCOPE
)
