"""Lets a page of any origin call the tenants' API. That takes no cookie, so a page needs a key of its own."""

from collections.abc import Awaitable
from dataclasses import dataclass

from litestar.types import ASGIApp, Message, Receive, Scope, Send

from saltgate.gateway.http.headers import header

_ANY_ORIGIN = b"access-control-allow-origin", b"*"
_ANSWER_HEADERS = _ANY_ORIGIN, (b"access-control-expose-headers", b"*")
_PREFLIGHT_HEADERS = (
    _ANY_ORIGIN,
    (b"access-control-allow-methods", b"GET, POST, DELETE"),
    (b"access-control-max-age", b"86400"),
    (b"vary", b"access-control-request-headers"),
)


@dataclass
class CrossOrigin:
    """The middleware for CORS, on the paths that begin with one of `prefixes` and on no others."""

    app: ASGIApp
    prefixes: tuple[str, ...]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if header(scope, b"origin") is None or not scope["path"].startswith(self.prefixes):
            return self.app(scope, receive, send)
        if scope.get("method") == "OPTIONS" and header(scope, b"access-control-request-method"):
            return _answer_preflight(scope, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_ANSWER_HEADERS]
            await send(message)

        return self.app(scope, receive, send_with_headers)


async def _answer_preflight(scope: Scope, send: Send) -> None:
    # A wildcard would not cover `Authorization`.
    wanted = (header(scope, b"access-control-request-headers") or "").encode("latin-1")
    headers = [*_PREFLIGHT_HEADERS, (b"access-control-allow-headers", wanted)]
    await send({"type": "http.response.start", "status": 204, "headers": headers})
    await send({"type": "http.response.body", "body": b"", "more_body": False})
