from litestar.middleware import ASGIMiddleware
from litestar.types import ASGIApp, Receive, ReceiveMessage, Scope, Send

from gateway.errors import ApiError
from gateway.http.bodies import MAX_BODY_BYTES

MAX_BODY_BYTES_AT_ONCE = 256 * 1024 * 1024


class Capacity(ASGIMiddleware):
    """Bounds the requests that a worker has in hand, and their bodies, so that its memory never runs out."""

    def __init__(self, max_requests: int, max_body_bytes: int = MAX_BODY_BYTES_AT_ONCE) -> None:
        self._free_requests = max_requests
        self._free_bytes = max_body_bytes

    async def handle(self, scope: Scope, receive: Receive, send: Send, next_app: ASGIApp) -> None:
        if not self._free_requests:
            raise _overloaded()
        received = 0

        async def counting_receive() -> ReceiveMessage:
            nonlocal received
            message = await receive()
            if message["type"] == "http.request":
                size = min(
                    len(message["body"]), MAX_BODY_BYTES - received
                )  # only an upload has more, on disk
                if size > self._free_bytes:
                    raise _overloaded()
                received += size
                self._free_bytes -= size
            return message

        self._free_requests -= 1
        try:
            await next_app(scope, counting_receive, send)
        finally:
            self._free_requests += 1
            self._free_bytes += received


def _overloaded() -> ApiError:
    return ApiError(503, "overloaded", "The server has all the requests that it can take; try again shortly.")
