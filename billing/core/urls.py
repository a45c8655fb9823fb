import re
from urllib.parse import urlsplit

from saltgate.billing.core.errors import InvalidInputError

CONSOLE_PREFIX = "/console"
DOMAIN = re.compile(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z][a-z0-9-]{0,61}[a-z0-9]")


def checked_http_url(text: str, what: str, *, is_base: bool = True, param: str | None = None) -> str:
    """Refuse what is not an HTTP URL. The error never quotes it, since it may hold a secret."""
    try:
        parts = urlsplit(text := text.strip())
        is_valid = (
            parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        )
    except ValueError:
        is_valid = False
    has_gaps = not text.isprintable() or any(map(str.isspace, text))
    if not is_valid or (is_base and parts.query) or parts.fragment or has_gaps:
        kind = "base URL" if is_base else "URL"
        raise InvalidInputError(f"{what} must be a {kind} that starts with http:// or https://", param=param)
    return text.rstrip("/") if is_base else text
