from litestar import Router
from litestar.handlers import BaseRouteHandler
from litestar.params import QueryParameter

from gateway.admin import prices, tenants, usage
from gateway.errors import invalid
from gateway.http.access import Connection
from gateway.http.bodies import ExactJsonRequest


async def _refuse_unknown_query(connection: Connection, handler: BaseRouteHandler) -> None:
    """A mistyped filter must not quietly give everyone's figures."""
    parameters = handler.parsed_fn_signature.parameters
    known = ["limit", "cursor"] if "page" in parameters else []
    for name, parameter in parameters.items():
        if isinstance(parameter.kwarg_definition, QueryParameter):
            known.append(parameter.kwarg_definition.name or name)
    for name in connection.query_params:
        if name not in known:
            raise invalid(
                name, f"There is no parameter {name!r}; this route takes {', '.join(known) or 'none'}."
            )


router = Router(
    "/admin/v1",
    route_handlers=[tenants.router, prices.router, usage.router],
    guards=[_refuse_unknown_query],
    request_class=ExactJsonRequest,
)
