"""Responses that are files."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from litestar.response.base import ASGIResponse
from litestar.types import Receive, Scope, Send

from saltgate.gateway.http.replies import until_disconnected

Disposition = Literal["inline", "attachment"]


def file_headers(name: str, disposition: Disposition) -> dict[str, str]:
    """The headers that serve a file safely. `name` is not escaped, so it must be our own, in plain ASCII."""
    return {
        "content-disposition": f'{disposition}; filename="{name}"',
        "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'",
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }


class Download(ASGIResponse):
    """A file that is made as fast as it is read. An error before its first part gets its own status."""

    def __init__(self, parts: AsyncGenerator[bytes, None], name: str, media_type: str) -> None:
        self._parts = parts
        self._headers = {"content-type": media_type} | file_headers(name, "attachment")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            first = await anext(parts)
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            client_left = asyncio.create_task(until_disconnected(receive))
            try:
                async for part in parts:
                    if client_left.done():
                        return
                    await send({"type": "http.response.body", "body": part, "more_body": True})
            finally:
                client_left.cancel()
            await send({"type": "http.response.body", "body": b"", "more_body": False})
