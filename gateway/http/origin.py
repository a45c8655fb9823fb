from saltgate.gateway.errors import invalid
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.headers import header
from saltgate.gateway.inference.request import Origin
from saltgate.gateway.telemetry.observation import TRACE_HEADERS

MAX_IDEMPOTENCY_KEY_LENGTH = 255


def origin_of(request: TenantRequest) -> Origin:
    key = header(request.scope, b"idempotency-key")
    if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_LENGTH:
        message = f"The header 'Idempotency-Key' must have 1 to {MAX_IDEMPOTENCY_KEY_LENGTH} characters."
        raise invalid("Idempotency-Key", message)
    trace_headers = {name: value for name in TRACE_HEADERS if (value := header(request.scope, name.encode()))}
    return Origin(request.auth, key, trace_headers)
