from functools import partial
from typing import Any

from litestar import Litestar, Request, Response
from litestar.middleware import DefineMiddleware
from litestar.types import LifeSpanReceive, LifeSpanScope, LifeSpanSend, Receive, Scope, Send

from billing.amounts import Amount, decode_amount
from gateway import console
from gateway.admin import routes as admin
from gateway.admin.payments import receive_stripe_event
from gateway.dialects import routes as dialects
from gateway.dialects.bedrock import routes as bedrock
from gateway.dialects.openai.batches.runner import BatchRunner
from gateway.http import health
from gateway.http.access import AccessGuard
from gateway.http.bodies import JsonRequest
from gateway.http.dependencies import dependencies
from gateway.http.metrics import get_metrics
from gateway.http.openapi import AmountSchema, openapi_config
from gateway.services import Services


class _App(Litestar):
    async def __call__(
        self, scope: Scope | LifeSpanScope, receive: Receive | LifeSpanReceive, send: Send | LifeSpanSend
    ) -> None:
        if scope["type"] != "lifespan" and scope["path"].startswith(bedrock.PREFIX):
            scope["path"] = bedrock.with_model_in_one_segment(scope["path"])
        await super().__call__(scope, receive, send)


def _error_response(
    services: Services, request: Request[Any, Any, Any], exception: Exception
) -> Response[Any]:
    return console.error_page(request, exception) or dialects.error_response(
        services.tally, request, exception
    )


def create_app(services: Services) -> Litestar:
    tenants = dialects.router(services.config.max_requests)
    stripe = services.config.stripe
    webhooks = [receive_stripe_event] if stripe and stripe.webhook_secret else []
    return _App(
        route_handlers=[
            health.router,
            get_metrics,
            tenants,
            admin.operator_router,
            admin.account_router,
            *webhooks,
            console.router(services),
        ],
        middleware=[DefineMiddleware(AccessGuard, catalog=services.catalog, clock=services.database.clock)],
        dependencies=dependencies(services),
        lifespan=[services.running(), BatchRunner(services).running()],
        exception_handlers={Exception: partial(_error_response, services)},
        request_class=JsonRequest,
        type_encoders={Amount: str},
        type_decoders=[(lambda annotation: annotation is Amount, decode_amount)],
        openapi_config=openapi_config(),
        plugins=[AmountSchema()],
        logging_config=None,
    )
