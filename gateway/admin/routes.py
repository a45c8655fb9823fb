from litestar import Router

from gateway.admin import prices, tenants, usage
from gateway.http.bodies import ExactJsonRequest

router = Router(
    "/admin/v1",
    route_handlers=[tenants.router, prices.router, usage.router],
    request_class=ExactJsonRequest,
)
