from litestar import Litestar, Router

from billing.amounts import Amount, decode_amount
from gateway.admin import routes as admin
from gateway.dialects.openai import routes as openai
from gateway.http import health
from gateway.http.access import AccessGuard, refuse_nul_in_url
from gateway.http.bodies import MAX_BODY_BYTES, JsonRequest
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
        guards=[AccessGuard(services.catalog, services.database.clock), refuse_nul_in_url],
        dependencies=dependencies(services),
        lifespan=[services.running()],
        exception_handlers={Exception: error_response},
        request_class=JsonRequest,
        request_max_body_size=MAX_BODY_BYTES,
        type_encoders={Amount: str},
        type_decoders=[(lambda annotation: annotation is Amount, decode_amount)],
        openapi_config=openapi_config(),
        plugins=[AmountSchema()],
        logging_config=None,
    )
