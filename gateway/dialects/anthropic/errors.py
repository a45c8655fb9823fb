from collections.abc import Sequence
from datetime import timedelta

from litestar import Response

from saltgate.billing.core.clock import system_clock
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.shared import JSON
from saltgate.gateway.errors import ApiError
from saltgate.gateway.rates import RateStatus

_OVERLOADED = 529
_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    _OVERLOADED: "overloaded_error",
}


def headers_for(request_id: str | None, rates: Sequence[RateStatus]) -> dict[str, str]:
    headers = {"request-id": request_id, "x-request-id": request_id} if request_id else {}
    for unit, limit, remaining, reset_ms in rates:
        reset = system_clock() + timedelta(milliseconds=reset_ms + 999)
        headers[f"anthropic-ratelimit-{unit}-limit"] = str(limit)
        headers[f"anthropic-ratelimit-{unit}-remaining"] = str(remaining)
        headers[f"anthropic-ratelimit-{unit}-reset"] = f"{reset:%Y-%m-%dT%H:%M:%SZ}"
    return headers


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(_status(error), "api_error" if error.status >= 500 else "invalid_request_error")
    # Agents look for these words, and then shorten their history.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    detail = {"type": kind, "message": message, "details": {"error_code": error.code}}
    return {"type": "error", "error": detail, "request_id": error.request_id}


def error_response(error: ApiError) -> Response[object]:
    headers = error.headers | headers_for(error.request_id, error.rates)
    if error.status == 402:
        headers.pop("retry-after", None)  # it may be weeks, and Anthropic's clients sleep out any
    return Response(error_body(error), status_code=_status(error), headers=headers, media_type=JSON)


def _status(error: ApiError) -> int:
    return _OVERLOADED if error.code == "overloaded" else error.status
