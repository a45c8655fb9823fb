from litestar import Response

from saltgate.gateway.dialects.shared import JSON
from saltgate.gateway.errors import ApiError

# By our status: Bedrock's name, and the status that it has there.
_EXCEPTIONS = {
    401: ("AccessDenied", 403),
    402: ("ServiceQuotaExceeded", 402),  # Bedrock has no status for money, and boto3 goes by the name
    403: ("AccessDenied", 403),
    404: ("ResourceNotFound", 404),
    409: ("Conflict", 409),
    429: ("Throttling", 429),
    500: ("InternalServer", 500),
    502: ("ModelError", 424),
    503: ("ServiceUnavailable", 503),
}


def headers_for(request_id: str | None) -> dict[str, str]:
    return {"x-amzn-requestid": request_id, "x-request-id": request_id} if request_id else {}


def error_response(error: ApiError) -> Response[object]:
    name, status = _EXCEPTIONS.get(error.status, ("Validation", error.status))
    headers = error.headers | headers_for(error.request_id) | {"x-amzn-errortype": f"{name}Exception"}
    if "retry-after" in headers and status != 402:
        headers["x-amz-retry-after"] = str(int(headers["retry-after"]) * 1000)
    return Response({"message": str(error)}, status_code=status, headers=headers, media_type=JSON)
