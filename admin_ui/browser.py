"""What a request says about the browser that sent it, and the cookies that it keeps for us."""

import hmac
import re
from typing import Any
from urllib.parse import quote, unquote

from litestar import Request
from litestar.datastructures import Cookie

from saltgate.admin_ui.interface import Gateway
from saltgate.admin_ui.paths import PREFIX
from saltgate.billing.accounts.credentials import new_secret
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.users.schemas import SignIn, SignInClient
from saltgate.billing.users.sessions import SESSION_LIFE

_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?", re.ASCII)
_SECRET = re.compile(r"[0-9a-f]{48}")
_NOTICE_SECONDS = 60
_MOST_NOTICE_BYTES = 3000  # a browser drops a cookie of over 4 KiB
_TOKEN_SECONDS = 365 * 86_400
_BROWSERS = {"Edg/": "Edge", "Firefox/": "Firefox", "Chrome/": "Chrome", "Safari/": "Safari"}
_SYSTEMS = {"Android": "Android", "iPhone": "iOS", "Mac OS": "macOS", "Windows": "Windows", "Linux": "Linux"}


class Browser:
    """The browser behind a request. It has a secret even before it signs in, which guards that form too."""

    def __init__(self, request: Request[Any, Any, Any], gateway: Gateway) -> None:
        self._request, installation_id = request, gateway.installation_id
        self._public_url = gateway.public_url
        self._address, self._network = gateway.address_of(request)
        # Servers on one host share cookies whatever their ports, so each installation has its own names.
        self._secret_name, self._notice_name = f"saltgate_{installation_id}", f"notice_{installation_id}"
        self._token_name = f"browser_{installation_id}"
        self.cookies: list[Cookie] = []
        self.secret = request.cookies.get(self._secret_name, "")
        if not _SECRET.fullmatch(self.secret):
            self.secret = new_secret("")
            # Another site's form comes without our cookie, and a new one would replace the session's.
            if request.method == "GET":
                self._keep_secret(self.secret)

    @property
    def csrf_token(self) -> str:
        return hmac.digest(self.secret.encode(), b"csrf", "sha256").hex()

    @property
    def origin(self) -> str:
        """Where links lead: the public address, or without one the server's as this browser knows it."""
        return self._public_url or self._own_origin

    @property
    def _own_origin(self) -> str:
        if not _HOST.fullmatch(host := self._request.headers.get("host", "")):
            raise InvalidInputError("The Host header is missing or malformed.")
        return f"{'https' if self._is_secure else 'http'}://{host}"

    @property
    def client(self) -> SignInClient:
        agent = self._request.headers.get("user-agent", "")
        names = (
            next((name for mark, name in known.items() if mark in agent), "")
            for known in (_BROWSERS, _SYSTEMS)
        )
        name = " on ".join(filter(None, names)) or "Unknown browser"
        token = self._request.cookies.get(self._token_name, "")
        return SignInClient(self._address, self._network, name, token)

    @property
    def may_have_shown_the_form(self) -> bool:
        """Whether a form may be ours. Another site's lacks our cookie, or has a header that says so."""
        is_foreign = self._request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        return self._request.cookies.get(self._secret_name) == self.secret and not is_foreign

    @property
    def was_on_our_page(self) -> bool:
        """Whether the browser itself says that a page of ours sent this, which no other page can make it."""
        headers = self._request.headers
        return self.may_have_shown_the_form and headers.get("origin") == self._own_origin

    @property
    def last_page(self) -> str:
        """The path and query of the console's page that led here, if one did."""
        address, is_ours, page = self._request.headers.get("referer", "").partition(f"{PREFIX}/")
        return f"/{page}" if is_ours and address.endswith(f"//{self._request.headers.get('host')}") else ""

    def has_token(self, token: str) -> bool:
        return self.may_have_shown_the_form and hmac.compare_digest(token.encode(), self.csrf_token.encode())

    def keep(self, sign_in: SignIn) -> None:
        self._keep_secret(sign_in.secret)
        self._set(self._token_name, sign_in.browser_token, _TOKEN_SECONDS)

    def leave_notice(self, text: str) -> None:
        """Keep a message for the next page to show."""
        while len(quoted := quote(text, safe="")) > _MOST_NOTICE_BYTES:
            text = f"{text[: len(text) * 9 // 10]}\N{HORIZONTAL ELLIPSIS}"
        self._set(self._notice_name, quoted, _NOTICE_SECONDS)

    def take_notice(self) -> str:
        if text := self._request.cookies.get(self._notice_name, ""):
            self._set(self._notice_name, "", 0)
        return unquote(text)

    @property
    def _is_secure(self) -> bool:
        forwarded = self._request.headers.get("x-forwarded-proto", "").partition(",")[0]
        return "https" in (self._request.scope["scheme"], forwarded.strip())

    def _keep_secret(self, secret: str) -> None:
        self.secret = secret
        self._set(self._secret_name, secret, int(SESSION_LIFE.total_seconds()))

    def _set(self, name: str, value: str, seconds: int) -> None:
        cookie = Cookie(name, PREFIX, value, seconds, secure=self._is_secure, httponly=True, samesite="lax")
        self.cookies = [*(one for one in self.cookies if one.key != name), cookie]
