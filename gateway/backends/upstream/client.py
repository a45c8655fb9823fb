"""HTTP to one upstream."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from importlib.metadata import version
from io import BytesIO
from typing import Self

import aiohttp
from aiohttp import ClientResponse
from aiohttp.http import HttpProcessingError
from yarl import URL

from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.gateway import sse
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.timeouts import CoarseTimeouts

EXCHANGE_ERRORS = (
    UpstreamError,
    sse.EventTooLongError,
    aiohttp.ClientError,
    HttpProcessingError,
    TimeoutError,
)

UNREACHABLE = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError

_SILENCE_SECONDS = 600
_CONNECT_SECONDS = 10
_MOST_HEADER_BYTES = 64 * 1024
_SENT_AT_ONCE_BYTES = 64 * 1024
_IDLE_SECONDS = 4  # vLLM and SGLang close an idle connection after 5
_PATHS = ("/models", "/completions", "/chat/completions", "/embeddings", "/rerank")
_PATHS_FROM_THE_ROOT = ("/props", "/api/embed")  # llama.cpp's and Ollama's


class UpstreamClient:
    """It keeps no cookies and asks for no compression, which holds events back.

    It follows no redirect, so that keys and prompts go nowhere else.
    """

    def __init__(self, config: UpstreamConfig) -> None:
        self._urls = {path: URL(config.url + path) for path in _PATHS}
        self._urls |= {path: URL(config.url.removesuffix("/v1") + path) for path in _PATHS_FROM_THE_ROOT}
        self._timeouts = CoarseTimeouts()
        self._headers = {"content-type": "application/json", "user-agent": f"saltgate/{version('saltgate')}"}
        if config.api_key:
            self._headers["authorization"] = f"Bearer {config.api_key}"

    async def __aenter__(self) -> Self:
        self._pooled = self._new_session(aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS))
        self._unpooled = self._new_session(aiohttp.TCPConnector(limit=0, force_close=True))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._pooled.close()
        await self._unpooled.close()

    async def send(self, path: str, headers: Mapping[str, str], body: bytes | None = None) -> ClientResponse:
        """Returns once the answer's headers have come. Raises one of `EXCHANGE_ERRORS`.

        A server may close an idle connection just as a request goes out on it. So a request whose connection
        ends with no answer at all is sent once more, on a new one.
        """
        try:
            return await self._send_with(self._pooled, path, headers, body)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            return await self._send_with(self._unpooled, path, headers, body)

    def _send_with(
        self, session: aiohttp.ClientSession, path: str, headers: Mapping[str, str], body: bytes | None
    ) -> Awaitable[ClientResponse]:
        if session.closed:
            raise UpstreamError("the server is stopping")
        # A long body goes in pieces, so that an abort stops it.
        data = BytesIO(body) if body and len(body) > _SENT_AT_ONCE_BYTES else body
        method = "POST" if body else "GET"
        sending = session.request(method, self._urls[path], headers=headers, data=data, allow_redirects=False)
        return self._timeouts.wait_for(sending, _SILENCE_SECONDS)

    def _new_session(self, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            skip_auto_headers=["accept-encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            max_field_size=_MOST_HEADER_BYTES,
        )


async def next_bytes(response: ClientResponse) -> bytes:
    """More of the body, or nothing at its end.

    aiohttp's `readany` alone would drop what arrived before a disconnect, and hang after a broken chunk.
    """
    for _ in range(_SILENCE_SECONDS):
        if (piece := response.content._read_nowait(-1)) or response.content.at_eof():
            return piece
        if not (response.connection and response.connection.transport):
            raise UpstreamError("its answer broke off")
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await response.content.readany()
    raise TimeoutError


async def whole_body(response: ClientResponse, most_bytes: int = sse.MAX_EVENT_BYTES) -> bytes:
    body = bytearray()
    while piece := await next_bytes(response):
        body += piece
        if len(body) > most_bytes:
            raise UpstreamError("its answer is too long")
    return bytes(body)


def hang_up(response: ClientResponse) -> None:
    """Ends an answer that is still coming. A polite close would let the server generate on, unbilled."""
    if connection := response.connection:
        if connection.transport:
            connection.transport.abort()
        response.close()


def cause_of(error: Exception) -> str:
    """Words that are safe to log. aiohttp's own may quote the answer, and so the prompt."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {error.os_error}"
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, UpstreamError | sse.EventTooLongError):
        return str(error)
    return f"its answer broke off or is not HTTP ({type(error).__name__})"
