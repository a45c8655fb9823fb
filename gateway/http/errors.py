"""Every exception as an `ApiError`, and that in OpenAI's shape, which the operator API uses too."""

from contextlib import suppress
from http import HTTPStatus
from typing import Any

import structlog
from litestar import Request
from litestar.exceptions import HTTPException, ValidationException
from msgspec import Struct

from billing.errors import (
    BillingError,
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    PaymentsError,
    StoreError,
)
from engine.errors import ContextLengthError, InvalidRequestError
from gateway.errors import ApiError, database_unavailable
from gateway.http.bodies import has_unread_body
from gateway.http.fields import naming_the_field
from gateway.telemetry import metrics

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
    """Counts it, and logs it if the fault is ours."""
    if isinstance(exception, ValidationException):
        exception = naming_the_field(exception, request.scope.get("route_handler")) or exception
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
    return ApiError(500, "internal_error", "Something went wrong on our side.")
