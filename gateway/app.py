"""Builds a worker's Litestar app from its routes and middleware."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from litestar import Litestar, Request, Response, Router
from litestar.middleware import DefineMiddleware
from litestar.types import LifeSpanReceive, LifeSpanScope, LifeSpanSend, Receive, Scope, Send

from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.gateway import console
from saltgate.gateway.admin import routes as admin
from saltgate.gateway.admin.payments import receive_stripe_event
from saltgate.gateway.batches import routes as batches
from saltgate.gateway.batches.runner import BatchRunner
from saltgate.gateway.dialects import routes as dialects
from saltgate.gateway.dialects.bedrock import routes as bedrock
from saltgate.gateway.http import probes
from saltgate.gateway.http.access import AccessGuard
from saltgate.gateway.http.bodies import JsonRequest
from saltgate.gateway.http.capacity import Capacity, assigning_slots
from saltgate.gateway.http.connections import Connections
from saltgate.gateway.http.cors import CrossOrigin
from saltgate.gateway.http.dependencies import dependencies
from saltgate.gateway.http.edge import Edge
from saltgate.gateway.http.openapi import AmountSchema, openapi_config
from saltgate.gateway.jobs import running
from saltgate.gateway.services import Services

_TENANT_PATHS = "/v1/", "/v2/rerank", "/rerank", bedrock.PREFIX


class _App(Litestar):
    def __call__(
        self, scope: Scope | LifeSpanScope, receive: Receive | LifeSpanReceive, send: Send | LifeSpanSend
    ) -> Coroutine[Any, Any, None]:
        if scope["type"] != "lifespan" and scope["path"].startswith(bedrock.PREFIX):
            scope["path"] = bedrock.with_model_in_one_segment(scope["path"])
        return super().__call__(scope, receive, send)


def _error_response(request: Request[Any, Any, Any], exception: Exception) -> Response[Any]:
    return console.error_page(request, exception) or dialects.error_response(
        request.app.state.services.tally, request, exception
    )


@asynccontextmanager
async def _lifespan(app: Litestar) -> AsyncIterator[None]:
    services, connections = app.state.services, app.state.connections
    async with services.running(), BatchRunner(services).running(), running([connections.keep_sweeping]):
        yield


def create_app(services: Services) -> Litestar:
    app, config = app_with_routes(), services.config
    connections = Connections(config.listen_port, config.max_connections, config.client_timeout_seconds)
    app.state.update(services=services, connections=connections)
    if config.stripe and config.stripe.webhook_secret:
        app.register(receive_stripe_event)
    capacity = Capacity(services.queues, config.max_requests, config.client_timeout_seconds)
    app.asgi_handler = Edge(
        CrossOrigin(app.asgi_handler, _TENANT_PATHS), connections, capacity, config.trusted_proxies
    )
    return app


def app_with_routes() -> Litestar:
    """The part of the app that is slow to build. It depends on no setting, so it can be built ahead."""

    def services() -> Services:
        given: Services = app.state["services"]
        return given

    app = _App(
        route_handlers=[
            probes.router,
            dialects.router,
            Router("/v1", route_handlers=[batches.router], opt=dialects.ACCESS, tags=["OpenAI"]),
            admin.operator_router,
            admin.account_router,
            console.router(services),
            console.lead_to_the_console,
        ],
        middleware=[DefineMiddleware(AccessGuard, services=services), assigning_slots],
        dependencies=dependencies(services),
        lifespan=[_lifespan],
        exception_handlers={Exception: _error_response},
        request_class=JsonRequest,
        type_encoders={Amount: str},
        type_decoders=[(lambda annotation: annotation is Amount, decode_amount)],
        openapi_config=openapi_config(),
        plugins=[AmountSchema()],
        logging_config=None,
    )
    return app
