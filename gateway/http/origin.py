from contextlib import suppress
from itertools import islice

from saltgate.billing.metering.attribution import MOST_TAGS, recorded_name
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
    tags = header(request.scope, _TAGS_HEADER)
    return Origin(request.auth, key, trace_headers, tags=_tags_in(tags) if tags else ())


def _tags_in(text: str) -> tuple[str, ...]:
    """The tags between commas, and one more than a request may have, so that its reply can say so."""
    with suppress(UnicodeError):  # browsers send Latin-1, and most other clients UTF-8
        text = text.encode("latin-1").decode()
    tags = dict.fromkeys(filter(None, (part.strip() for part in text.split(","))))
    return tuple(map(recorded_name, islice(tags, MOST_TAGS + 1)))
