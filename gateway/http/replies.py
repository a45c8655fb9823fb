"""Sends a reply's bytes, and stops its generation if the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable

from litestar.response.base import ASGIResponse
from litestar.types import Receive, Scope, Send

from saltgate.gateway.inference.reply import Reply

_WATCH_AFTER_SECONDS = 0.1


class ReplyResponse(ASGIResponse):
    """The HTTP response for a `Reply`.

    Nothing is sent before `body` has its first bytes, so an error until then gets its own status.
    Until then, `headers` may be added to.
    """

    def __init__(
        self,
        reply: Reply,
        body: Awaitable[bytes] | AsyncIterator[bytes],
        media_type: str,
        headers: dict[str, str],
    ) -> None:
        self.reply = reply
        self._body = body
        self._media_type = media_type
        self._headers = headers
        self._watcher: asyncio.Task[None] | None = None

    async def whole(self) -> bytes:
        """The body of a reply that does not stream, without a client."""
        assert isinstance(self._body, Awaitable)
        return await self._body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Watching costs as much as a quick reply does, so for a whole one it begins a little later.
        delay = _WATCH_AFTER_SECONDS if isinstance(self._body, Awaitable) else 0
        watching = asyncio.get_running_loop().call_later(delay, self._watch, receive)
        try:
            if isinstance(self._body, Awaitable):
                await self._begin(send, await self._body, more=False)
                return
            await self._begin(send, await anext(self._body), more=True)
            # A task wakes through every frame of its stack, and this one has all the middleware's.
            rest = self._send_rest(send, self._body)
            await (rest if self.reply.is_complete else asyncio.create_task(rest))
        finally:
            watching.cancel()
            if self._watcher:
                self._watcher.cancel()
            self.reply.cancel()

    async def _begin(self, send: Send, body: bytes, *, more: bool) -> None:
        headers = [
            (b"content-type", self._media_type.encode()),
            *[(name.encode(), value.encode()) for name, value in self._headers.items()],
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold a stream back
        ]
        if not more:
            headers.append((b"content-length", b"%d" % len(body)))
        if self.reply.is_replayed:
            headers.append((b"idempotent-replayed", b"true"))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _send_rest(self, send: Send, parts: AsyncIterator[bytes]) -> None:
        async for part in parts:
            if self._watcher and self._watcher.done():
                return
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    def _watch(self, receive: Receive) -> None:
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(receive))

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        await until_disconnected(receive)
        self.reply.cancel()


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
