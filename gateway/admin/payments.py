from typing import Any

from litestar import Request, post
from litestar.params import FromPath, JSONBody

from billing.payments.schemas import NewTopUp, TopUp
from gateway.admin.scope import Actor, OwnTenant
from gateway.http.access import NEEDS_DATABASE, PUBLIC
from gateway.http.dependencies import InjectedServices


@post("/tenants/{tenant_id:str}/top-ups", tags=["Payments"])
async def start_top_up(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[NewTopUp]
) -> TopUp:
    return await services.clerk.payments.start_top_up(tenant_id, data, actor)


@post("/top-ups")
async def start_own_top_up(
    services: InjectedServices, actor: Actor, tenant_scope: OwnTenant, data: JSONBody[NewTopUp]
) -> TopUp:
    return await services.clerk.payments.start_top_up(tenant_scope, data, actor)


@post("/webhooks/stripe", status_code=204, opt={**PUBLIC, **NEEDS_DATABASE}, tags=["Payments"])
async def receive_stripe_event(services: InjectedServices, request: Request[Any, Any, Any]) -> None:
    """It takes no key: Stripe's signature is the proof."""
    signature = request.headers.get("stripe-signature", "")
    await services.clerk.payments.receive_webhook(await request.body(), signature)
