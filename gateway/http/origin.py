from itertools import islice

from saltgate.billing.metering.attribution.names import MOST_TAGS, recorded_name
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.headers import header
from saltgate.gateway.inference.request import TAGS_HEADER, Origin
from saltgate.gateway.telemetry.observation import TRACE_HEADERS

MAX_IDEMPOTENCY_KEY_LENGTH = 255

_TAGS_HEADER = TAGS_HEADER.encode()


def origin_of(request: TenantRequest) -> Origin:
    key = header(request.scope, b"idempotency-key")
    if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_LENGTH:
        message = f"The header 'Idempotency-Key' must have 1 to {MAX_IDEMPOTENCY_KEY_LENGTH} characters."
        raise invalid("Idempotency-Key", message)
    trace_headers = {name: value for name in TRACE_HEADERS if (value := header(request.scope, name.encode()))}
    has_tags = header(request.scope, _TAGS_HEADER) is not None
    return Origin(request.auth, key, trace_headers, tags=_tags_of(request) if has_tags else ())


def _tags_of(request: TenantRequest) -> tuple[str, ...]:
    """The tags of every such header, and one more than a request may have, so that its reply can say so."""
    sent = b",".join(value for name, value in request.scope["headers"] if name == _TAGS_HEADER)
    text = sent.decode(errors="backslashreplace")
    tags = dict.fromkeys(filter(None, (part.strip() for part in text.split(","))))
    return tuple(map(recorded_name, islice(tags, MOST_TAGS + 1)))
