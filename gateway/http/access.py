"""Who may call a route. One guard covers the whole app, so a route that says nothing is the operator's."""

from enum import Enum, auto
from typing import Any

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler

from billing.accounts.schemas import Caller
from billing.catalog import Catalog
from billing.clock import Clock
from gateway.errors import ApiError, database_unavailable, invalid

Connection = ASGIConnection[Any, Any, Any, Any]
TenantRequest = Request[Any, Caller, Any]


class Access(Enum):
    PUBLIC = auto()
    TENANT = auto()
    OPERATOR = auto()


# For a route's or router's `opt`.
PUBLIC = {"access": Access.PUBLIC}
TENANT = {"access": Access.TENANT}


class AccessGuard:
    """Runs before the body is read. On a tenant's route, it puts the `Caller` in `request.auth`."""

    def __init__(self, catalog: Catalog, clock: Clock) -> None:
        self._catalog = catalog
        self._clock = clock

    async def __call__(self, connection: Connection, handler: BaseRouteHandler) -> None:
        match handler.opt.get("access", Access.OPERATOR):
            case Access.TENANT:
                connection.scope["auth"] = self._caller(connection)
            case Access.OPERATOR:
                require_operator(connection, self._catalog)

    def _caller(self, connection: Connection) -> Caller:
        caller = self._catalog.caller(_bearer_token(connection, self._catalog))
        if caller is None:
            raise _unauthorized("This is not a tenant's API key, or it was revoked or rotated.")
        if (expires_at := caller.key.expires_at) and expires_at <= self._clock():
            raise _unauthorized(f"This API key expired at {expires_at:%Y-%m-%dT%H:%M:%SZ}.")
        if caller.tenant.suspended_at:
            raise ApiError(403, "tenant_suspended", "This account is suspended; ask the operator.")
        return caller


def require_operator(connection: Connection, catalog: Catalog) -> None:
    if not catalog.is_admin(_bearer_token(connection, catalog)):
        raise _unauthorized("This route needs the admin key.")


async def refuse_nul_in_url(connection: Connection, _handler: BaseRouteHandler) -> None:
    # URLs hold ids and filters, and PostgreSQL cannot compare text that has a NUL.
    if "\0" in connection.scope["path"] or b"%00" in connection.scope["query_string"]:
        raise invalid(None, "The URL has a NUL character in it.")


def _bearer_token(connection: Connection, catalog: Catalog) -> str:
    match connection.headers.get("authorization", "").split(maxsplit=1):
        case [scheme, token] if scheme.lower() == "bearer":
            if not catalog.is_loaded:
                raise database_unavailable()  # a 401 would make the client give up on a good key
            return token.strip()
    raise _unauthorized("No API key was sent. Send it as the header 'Authorization: Bearer <key>'.")


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message)
