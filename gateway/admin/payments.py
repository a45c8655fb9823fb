from typing import Any

from litestar import Request, post
from litestar.params import FromPath, JSONBody

from saltgate.billing.payments.schemas import NewTopUp, TopUp
from saltgate.gateway.admin.scope import Actor, OneTenant
from saltgate.gateway.http.access import NEEDS_DATABASE, PUBLIC
from saltgate.gateway.http.capacity import public_body_of
from saltgate.gateway.http.dependencies import InjectedServices


@post("/tenants/{tenant_id:str}/top-ups", tags=["Payments"])
async def start_top_up(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[NewTopUp]
) -> TopUp:
    return await services.billing_jobs.payments.start_top_up(tenant_id, data, actor)


@post("/top-ups")
async def start_own_top_up(
    services: InjectedServices, actor: Actor, tenant_scope: OneTenant, data: JSONBody[NewTopUp]
) -> TopUp:
    return await services.billing_jobs.payments.start_top_up(tenant_scope, data, actor)


@post(
    "/webhooks/stripe",
    status_code=204,
    opt={**PUBLIC, **NEEDS_DATABASE, **public_body_of(2**20)},
    tags=["Payments"],
)
async def receive_stripe_event(services: InjectedServices, request: Request[Any, Any, Any]) -> None:
    """Receive a webhook from Stripe. It needs no key: Stripe's signature is the proof."""
    signature = request.headers.get("stripe-signature", "")
    await services.billing_jobs.payments.receive_webhook(await request.body(), signature)
