"""Who may call a route. One guard covers the whole app, so a route that says nothing is the operator's."""

from enum import Enum, auto
from typing import Any

from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler

from billing.catalog import Catalog
from gateway.errors import ApiError, invalid

Connection = ASGIConnection[Any, Any, Any, Any]


class Access(Enum):
    PUBLIC = auto()
    TENANT = auto()
    OPERATOR = auto()


# For a route's or router's `opt`.
PUBLIC = {"access": Access.PUBLIC}
TENANT = {"access": Access.TENANT}


class AccessGuard:
    """Runs before the body is read. On a tenant's route, it puts the `Caller` in `request.auth`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def __call__(self, connection: Connection, handler: BaseRouteHandler) -> None:
        access = handler.opt.get("access", Access.OPERATOR)
        if access is Access.PUBLIC:
            return
        secret = _bearer_token(connection)
        if access is Access.TENANT:
            if (caller := self._catalog.caller(secret)) is None:
                raise _unauthorized("This is not a tenant's API key, or it was revoked.")
            connection.scope["auth"] = caller
        elif not self._catalog.is_admin(secret):
            raise _unauthorized("This route needs the admin key.")


async def refuse_nul_in_url(connection: Connection, _handler: BaseRouteHandler) -> None:
    # URLs hold ids and filters, and PostgreSQL cannot compare text that has a NUL.
    if "\0" in connection.scope["path"] or b"%00" in connection.scope["query_string"]:
        raise invalid(None, "The URL has a NUL character in it.")


def _bearer_token(connection: Connection) -> str:
    match connection.headers.get("authorization", "").split(maxsplit=1):
        case [scheme, token] if scheme.lower() == "bearer":
            return token.strip()
    raise _unauthorized("No API key was sent. Send it as the header 'Authorization: Bearer <key>'.")


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message)
