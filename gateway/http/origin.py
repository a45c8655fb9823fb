from gateway.errors import invalid
from gateway.http.access import TenantRequest
from gateway.inference.request import Origin
from gateway.telemetry.observation import TRACE_HEADERS

MAX_IDEMPOTENCY_KEY_LENGTH = 255


def origin_of(request: TenantRequest) -> Origin:
    headers = request.headers
    key = headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_LENGTH:
        message = f"The header 'Idempotency-Key' must have 1 to {MAX_IDEMPOTENCY_KEY_LENGTH} characters."
        raise invalid("Idempotency-Key", message)
    return Origin(request.auth, key, {name: headers[name] for name in TRACE_HEADERS if name in headers})
