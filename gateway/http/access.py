"""Who may call a route. One guard covers the whole app, so a route that says nothing is the operator's."""

from collections.abc import Iterator
from datetime import datetime
from enum import Enum, auto
from typing import Any

from litestar import Request
from litestar.types import ASGIApp, Receive, Scope, Send

from billing.accounts.schemas import Caller
from billing.catalog import Catalog
from billing.clock import Clock
from gateway.errors import ApiError, database_unavailable, invalid
from gateway.http.headers import header

TenantRequest = Request[Any, Caller, Any]


class Access(Enum):
    PUBLIC = auto()
    TENANT = auto()
    OPERATOR = auto()


# For a route's or router's `opt`.
PUBLIC = {"access": Access.PUBLIC}
TENANT = {"access": Access.TENANT}
NEEDS_DATABASE = {"needs_database": True}
NOTES_REFUSALS = {"notes_refusals": True}
NOTES_NO_REFUSALS = {"notes_refusals": False}  # among those that do, for one that asks nothing of a model
OPEN_WHEN_OVERDUE = {"open_when_overdue": True}  # what a tenant needs in order to pay


class AccessGuard:
    """Runs before the body is read. On a tenant's route, it puts the `Caller` in `request.auth`."""

    def __init__(self, app: ASGIApp, catalog: Catalog, clock: Clock) -> None:
        self._app = app
        self._catalog = catalog
        self._clock = clock

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = scope["route_handler"].opt
        access = options.get("access", Access.OPERATOR)
        if access is Access.TENANT:
            scope["auth"] = caller = self._caller(scope)
            check_standing(caller, self._clock(), is_paying=options.get("open_when_overdue", False))
        elif access is not Access.PUBLIC:
            require_operator(scope, self._catalog)
        # URLs hold ids and filters, and PostgreSQL cannot compare text that has a NUL.
        if "\0" in scope["path"] or b"%00" in scope["query_string"]:
            raise invalid(None, "The URL has a NUL character in it.")
        if options.get("needs_database") and self._catalog.is_out_of_touch:
            raise database_unavailable()
        await self._app(scope, receive, send)

    def _caller(self, scope: Scope) -> Caller:
        caller = next(filter(None, map(self._catalog.caller, _keys_sent(scope, self._catalog))), None)
        if caller is None:
            raise _unauthorized("This is not a tenant's API key, or it was revoked or rotated.")
        return caller


def check_standing(caller: Caller, now: datetime, *, is_paying: bool = False) -> None:
    if caller.key.revoked_at:
        raise _unauthorized("This API key was revoked.")
    if (expires_at := caller.key.expires_at) and expires_at <= now:
        raise _unauthorized(f"This API key expired at {expires_at:%Y-%m-%dT%H:%M:%SZ}.")
    if caller.tenant.suspension_cause == "overdue":
        if not is_paying:
            message = "This account is suspended until it pays; see /v1/account/invoices?status=overdue."
            raise ApiError(403, "tenant_suspended", message)
    elif caller.tenant.suspended_at:
        raise ApiError(403, "tenant_suspended", "This account is suspended; ask the operator.")


def require_operator(scope: Scope, catalog: Catalog) -> None:
    if not any(map(catalog.is_admin, _keys_sent(scope, catalog))):
        raise _unauthorized("This route needs the admin key.")


def _keys_sent(scope: Scope, catalog: Catalog) -> Iterator[str]:
    """Anthropic's clients may fill both headers, and one of them with a placeholder."""
    scheme, _, token = " ".join((header(scope, b"authorization") or "").split()).partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", (header(scope, b"x-api-key") or "").strip()]
    if not any(keys):
        if scheme.startswith("AWS4-"):
            raise _unauthorized("AWS signatures are not taken. Set AWS_BEARER_TOKEN_BEDROCK to your API key.")
        raise _unauthorized("No API key was sent. Send it as the header 'Authorization: Bearer <key>'.")
    if not catalog.is_loaded:
        raise database_unavailable()  # a 401 would make the client give up on a good key
    return filter(None, keys)


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message)
