"""Turns any exception into an `ApiError`, and that into OpenAI's shape, which the operator API uses too."""

import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import structlog
from litestar import Request
from litestar.exceptions import HTTPException, ValidationException
from litestar.handlers import BaseRouteHandler
from litestar.params import QueryParameter
from msgspec import Struct

from saltgate.billing.core.errors import (
    BillingError,
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    PaymentsError,
    StoreError,
)
from saltgate.engine.errors import ContextLengthError, InvalidRequestError
from saltgate.gateway.errors import ApiError, database_unavailable, internal_error, invalid, missing_parameter
from saltgate.gateway.http.bodies import has_unread_body
from saltgate.gateway.telemetry import metrics

_REFUSALS: dict[type[Exception], tuple[int, str]] = {
    InvalidInputError: (400, "invalid_value"),
    InvalidRequestError: (400, "invalid_value"),
    ContextLengthError: (400, "context_length_exceeded"),
    ForbiddenError: (403, "forbidden"),
    NotFoundError: (404, "not_found"),
    ConflictError: (409, "conflict"),
    PaymentsError: (503, "payments_unavailable"),
}
_TYPES = {402: "insufficient_quota", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "2"}}

_log = structlog.get_logger()
_BODY = "data"  # the argument that every handler takes it as
# msgspec locates these at the object, and has the field only in its message.
_OF_AN_OBJECT = re.compile(r"Object (missing required|contains unknown) field `(.{1,100})`")


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(Struct):
    error: ErrorDetail


def error_body(error: ApiError) -> ErrorBody:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return ErrorBody(ErrorDetail(str(error), kind, error.param, error.code))


def reported(request: Request[Any, Any, Any], exception: Exception) -> ApiError:
    """The exception as an `ApiError` with its headers. It is counted, and logged if the fault is ours."""
    if isinstance(exception, ValidationException):
        exception = _naming_the_field(exception, request.scope.get("route_handler")) or exception
    error = as_api_error(exception, f"{request.scope['method']} {request.scope['path']}")
    error.headers = _HEADERS.get(error.status, {}) | error.headers
    if has_unread_body(request.scope) and request.scope["http_version"] == "1.1":
        # Granian may close it. Unless the client is told, its next request on it would fail.
        error.headers["connection"] = "close"
    with suppress(OSError):  # no room for a new series
        metrics.errors.labels(error.status, error.code).inc()
    return error


def as_api_error(exception: Exception, where: str) -> ApiError:
    match exception:
        case ApiError():
            return exception
        case StoreError():
            _log.error("database failed", cause=str(exception))
            return database_unavailable()
        case BillingError() | InvalidRequestError():
            return ApiError(*_REFUSALS[type(exception)], str(exception), param=exception.param)
        case HTTPException(status_code=status) if status < 500:
            return ApiError(status, HTTPStatus(status).name.lower(), f"{exception.detail}: {where}")
    _log.error("request failed", path=where, exc_info=exception)
    return internal_error()


def _naming_the_field(exception: ValidationException, handler: BaseRouteHandler | None) -> ApiError | None:
    """Litestar's validation error, with the field named as the client spells it."""
    match exception.extra:
        case [{"message": str(problem)} as first, *_]:
            return _refusal(problem, _path_of(first.get("key", _BODY), handler))
    return None


def _path_of(key: str, handler: BaseRouteHandler | None) -> str:
    argument = handler.parsed_fn_signature.parameters.get(key) if handler else None
    if argument and isinstance(argument.kwarg_definition, QueryParameter):
        return argument.kwarg_definition.name or key
    return "" if key == _BODY else key


def _refusal(problem: str, path: str) -> ApiError:
    if not (found := _OF_AN_OBJECT.fullmatch(problem)):
        return invalid(path or None, f"'{path}': {problem}." if path else f"{problem}.")
    param = f"{path}.{found[2]}" if path else found[2]
    if found[1] == "missing required":
        return missing_parameter(param)
    return invalid(param, f"'{param}' is an unknown field.")
