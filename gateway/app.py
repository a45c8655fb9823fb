from litestar import Litestar

from billing.amounts import Amount, decode_amount
from gateway.admin import routes as admin
from gateway.dialects.openai import routes as openai
from gateway.http import health
from gateway.http.access import AccessGuard, refuse_nul_in_url
from gateway.http.bodies import MAX_BODY_BYTES, JsonRequest
from gateway.http.dependencies import dependencies
from gateway.http.errors import error_response
from gateway.http.openapi import AmountSchema, openapi_config
from gateway.services import Services


def create_app(services: Services) -> Litestar:
    return Litestar(
        route_handlers=[health.router, openai.router, admin.router],
        guards=[AccessGuard(services.catalog), refuse_nul_in_url],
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
