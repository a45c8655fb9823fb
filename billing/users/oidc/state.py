"""What ties a provider's answer to the browser that asked for it.

The state, the nonce and PKCE's verifier all derive from the browser's secret. So nothing is stored for a
stranger, any worker can finish what another began, and all three end when signing in replaces that secret.
"""

import base64
import hmac
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from saltgate.billing.core.errors import ForbiddenError

_LIFE_SECONDS = 600
_LONGEST_PATH = 300
_STATE = re.compile(r"(([0-9]{1,12})\.[0-9a-f]+\.([\w-]*))\.[0-9a-f]{64}", re.ASCII)


@dataclass(frozen=True)
class Attempt:
    """One trip of a browser to a provider. `onward` is the page that it was on its way to."""

    state: str
    nonce: str
    verifier: str
    onward: str


def new_attempt(browser_secret: str, provider_id: str, onward: str, now: datetime) -> Attempt:
    path = base64.urlsafe_b64encode(onward.encode() if len(onward) <= _LONGEST_PATH else b"").decode()
    text = f"{int(now.timestamp()) + _LIFE_SECONDS}.{secrets.token_hex(16)}.{path.rstrip('=')}"
    return _derived(browser_secret, provider_id, text, onward)


def resumed_attempt(browser_secret: str, provider_id: str, state: str, now: datetime) -> Attempt:
    if (parts := _STATE.fullmatch(state)) and int(parts[2]) > now.timestamp():
        with suppress(ValueError):
            onward = base64.urlsafe_b64decode(f"{parts[3]}==").decode()
            attempt = _derived(browser_secret, provider_id, parts[1], onward)
            if hmac.compare_digest(attempt.state, state):
                return attempt
    raise ForbiddenError("This sign-in has ended, or began in another browser. Start again.")


def _derived(browser_secret: str, provider_id: str, text: str, onward: str) -> Attempt:
    signature, nonce, verifier = (
        hmac.digest(browser_secret.encode(), f"{purpose} {provider_id} {text}".encode(), "sha256").hex()
        for purpose in ("state", "nonce", "verifier")
    )
    return Attempt(f"{text}.{signature}", nonce, verifier, onward)
