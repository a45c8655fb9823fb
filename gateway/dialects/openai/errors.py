from collections.abc import Sequence

from litestar import Response

from saltgate.gateway.dialects.shared import JSON
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.errors import error_body
from saltgate.gateway.rates import RateStatus, duration


def headers_for(request_id: str | None, rates: Sequence[RateStatus]) -> dict[str, str]:
    headers = {"x-request-id": request_id} if request_id else {}
    for unit, limit, remaining, reset_ms in rates:
        headers[f"x-ratelimit-limit-{unit}"] = str(limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(remaining)
        headers[f"x-ratelimit-reset-{unit}"] = duration(reset_ms)
    return headers


def error_response(error: ApiError) -> Response[object]:
    headers = error.headers | headers_for(error.request_id, error.rates)
    return Response(error_body(error), status_code=error.status, headers=headers, media_type=JSON)
