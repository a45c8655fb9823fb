"""Who may call a route. One guard covers the whole app, so a route that says nothing is the operator's."""

from collections.abc import Awaitable, Callable, Collection
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Literal

from litestar import Request
from litestar.types import ASGIApp, Receive, Scope, Send

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.callers import check_standing
from saltgate.gateway.errors import ApiError, database_unavailable, invalid, unauthorized
from saltgate.gateway.fairness import requester
from saltgate.gateway.http.headers import header
from saltgate.gateway.services import Services

TenantRequest = Request[Any, Caller, Any]


class Access(Enum):
    PUBLIC = auto()
    TENANT = auto()
    OPERATOR = auto()


KeyKind = Literal["ordinary", "management"]
"""A tenant's route that names no `key_kinds` takes only ordinary keys."""

# For a route's or router's `opt`.
PUBLIC = {"access": Access.PUBLIC}
TENANT = {"access": Access.TENANT}
ANY_KEY = {"key_kinds": ("ordinary", "management")}
NEEDS_MANAGEMENT_KEY = {"key_kinds": ("management",)}
NEEDS_DATABASE = {"needs_database": True}
NOTES_REFUSALS = {"notes_refusals": True}
NOTES_NO_REFUSALS = {"notes_refusals": False}  # for a route that calls no model, in a router that notes them
OPEN_WHEN_OVERDUE = {"open_when_overdue": True}  # what a tenant needs in order to pay


def access_of(scope: Scope) -> Access:
    access: Access = scope["route_handler"].opt.get("access", Access.OPERATOR)
    return access


class AccessGuard:
    """The middleware that checks a request's key. On a tenant's route it puts the `Caller` in `request.auth`.

    It checks the key before the body is read, and has it checked again after each wait.
    """

    def __init__(self, app: ASGIApp, services: Callable[[], Services]) -> None:
        self._app = app
        self._services = services

    @cached_property
    def _catalog(self) -> Catalog:
        return self._services().catalog

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if (access := access_of(scope)) is not Access.PUBLIC:
            if access is Access.TENANT:
                check_key = partial(self._check_tenant, scope, _keys_sent(scope, self._catalog))
            else:
                check_key = partial(require_operator, scope, self._catalog)
            check_key()
            requester.current().checks.append(check_key)
        # URLs hold ids and filters, and PostgreSQL cannot compare text that has a NUL.
        if "\0" in scope["path"] or b"%00" in scope["query_string"]:
            raise invalid(None, "The URL has a NUL character in it.")
        if scope["route_handler"].opt.get("needs_database") and self._catalog.is_out_of_touch:
            raise database_unavailable()
        return self._app(scope, receive, send)

    def _check_tenant(self, scope: Scope, keys: list[str]) -> None:
        for key in keys:
            if caller := self._catalog.caller(key):
                scope["auth"], is_paying = caller, "open_when_overdue" in scope["route_handler"].opt
                check_standing(caller, self._services().database.clock(), is_paying=is_paying)
                return _check_kind(caller, scope["route_handler"].opt.get("key_kinds", ("ordinary",)))
        raise unauthorized("This is not a tenant's API key, or it was revoked or rotated.")


def _check_kind(caller: Caller, taken: Collection[KeyKind]) -> None:
    if ("management" if caller.key.management else "ordinary") in taken:
        return
    if caller.key.management:
        message = "A management key works only under /v1/account. Use an ordinary key here."
        raise ApiError(403, "ordinary_key_required", message)
    message = "This route needs a management key. An owner can make one in the portal, under API keys."
    raise ApiError(403, "management_key_required", message)


def require_operator(scope: Scope, catalog: Catalog) -> None:
    if not any(map(catalog.is_admin, _keys_sent(scope, catalog))):
        raise unauthorized("This route needs the admin key.")


def _keys_sent(scope: Scope, catalog: Catalog) -> list[str]:
    """The keys in both headers, since Anthropic's clients may fill one of them with a placeholder."""
    scheme, _, token = " ".join((header(scope, b"authorization") or "").split()).partition(" ")
    keys = [token] if token and scheme.lower() == "bearer" else []
    if api_key := (header(scope, b"x-api-key") or "").strip():
        keys.append(api_key)
    if not keys:
        if scheme.startswith("AWS4-"):
            raise unauthorized("AWS signatures are not taken. Set AWS_BEARER_TOKEN_BEDROCK to your API key.")
        raise unauthorized("No API key was sent. Send it as the header 'Authorization: Bearer <key>'.")
    if not catalog.is_loaded:
        raise database_unavailable()  # a 401 would make the client give up on a good key
    return keys
