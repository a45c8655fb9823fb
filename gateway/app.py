from litestar import Litestar, Router
from litestar.middleware import DefineMiddleware

from billing.amounts import Amount, decode_amount
from gateway.admin import routes as admin
from gateway.dialects.openai import routes as openai
from gateway.http import health
from gateway.http.access import AccessGuard
from gateway.http.bodies import JsonRequest
from gateway.http.capacity import Capacity
from gateway.http.dependencies import dependencies
from gateway.http.errors import error_response
from gateway.http.metrics import get_metrics
from gateway.http.openapi import AmountSchema, openapi_config
from gateway.services import Services


def create_app(services: Services) -> Litestar:
    dialects = Router(
        "/", route_handlers=[openai.router], middleware=[Capacity(services.config.max_requests)]
    )
    return Litestar(
        route_handlers=[health.router, get_metrics, dialects, admin.operator_router, admin.account_router],
        middleware=[DefineMiddleware(AccessGuard, catalog=services.catalog, clock=services.database.clock)],
        dependencies=dependencies(services),
        lifespan=[services.running()],
        exception_handlers={Exception: error_response},
        request_class=JsonRequest,
        type_encoders={Amount: str},
        type_decoders=[(lambda annotation: annotation is Amount, decode_amount)],
        openapi_config=openapi_config(),
        plugins=[AmountSchema()],
        logging_config=None,
    )
