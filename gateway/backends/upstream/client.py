"""A keep-alive HTTP/1.1 client for one server, on llhttp's parser.

It calls back as bytes arrive, and needs no task for a request. A general client took a fifth of each
request's time. It has no redirects, cookies or proxies: keys and prompts go only where the operator said.
"""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol, cast
from urllib.parse import quote, urlsplit

import httptools

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600
_IDLE_SECONDS = 4  # vLLM and SGLang close an idle connection after 5


class ExchangeError(Exception):
    """Its text is ours, so it can be logged. An upstream's own words may quote the prompt."""


class Receiver(Protocol):
    def on_head(self, status: int, content_type: bytes) -> None: ...
    def on_data(self, data: bytes) -> None: ...
    def on_end(self, error: ExchangeError | None) -> None: ...


class Exchange:
    """One request. After `on_end` or `close`, its receiver hears nothing more."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver: Receiver | None = receiver
        self.transport: asyncio.Transport | None = None
        self.connecting: asyncio.Task[None] | None = None

    def set_reading(self, reading: bool) -> None:
        if self.transport and not self.transport.is_closing() and self.transport.is_reading() != reading:
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def close(self) -> None:
        self.receiver = None
        if self.transport:
            self.transport.abort()
        elif self.connecting:
            self.connecting.cancel()

    def end(self, error: ExchangeError | None) -> None:
        receiver, self.receiver, self.transport, self.connecting = self.receiver, None, None, None
        if receiver:
            receiver.on_end(error)


class _Connection(asyncio.Protocol):
    def __init__(
        self, on_idle: Callable[["_Connection"], None], on_lost: Callable[["_Connection"], None]
    ) -> None:
        self.heard_at = time.monotonic()
        self.exchange: Exchange | None = None
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._has_head = self._is_complete = self._is_reusable = False

    def send(self, exchange: Exchange, request: bytes) -> None:
        self.exchange, exchange.transport, self.heard_at = exchange, self.transport, time.monotonic()
        self._headers, self._has_head, self._is_complete = {}, False, False
        self.transport.write(request)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.heard_at, had_head = time.monotonic(), self._has_head
        if (exchange := self.exchange) is None:
            return self.transport.abort()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.fail("its answer is not HTTP")
        if self._has_head and not had_head and exchange.receiver:
            exchange.receiver.on_head(self._parser.get_status_code(), self._headers.get(b"content-type", b""))
        body, self._body = b"".join(self._body), []
        if body and exchange.receiver:
            exchange.receiver.on_data(body)
        if self._is_complete:
            exchange.set_reading(True)
            self.exchange = None
            if self._is_reusable:
                self._on_idle(self)
            else:
                self.transport.close()
            exchange.end(None)
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self._on_lost(self)
        ends_with_close = not self._headers.keys() & {b"content-length", b"transfer-encoding"}
        if self.exchange and self._has_head and ends_with_close and not error:
            self.exchange.end(None)
        self.fail("it closed the connection")

    def fail(self, cause: str) -> None:
        self.transport.abort()
        if exchange := self.exchange:
            self.exchange = None
            exchange.end(ExchangeError(cause))

    # The parser's callbacks. An interim response, such as 100 Continue, goes through them too.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._has_head = self._parser.get_status_code() >= 200

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        self._is_complete, self._is_reusable = self._has_head, self._parser.should_keep_alive()


class Client:
    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        url = urlsplit(base_url)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._address = url.hostname or "", url.port or (443 if self._tls else 80)
        self._base_path = quote(url.path, safe="/%:@")
        self._headers = _lines({"host": url.netloc.encode("idna").decode(), **headers})
        self._connections: set[_Connection] = set()
        self._idle: deque[_Connection] = deque()

    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, receiver: Receiver
    ) -> Exchange:
        """No header may have a line break in it."""
        head = f"{method} {self._base_path}{path} HTTP/1.1\r\n{self._headers}{_lines(headers)}"
        request = b"%scontent-length: %d\r\n\r\n%s" % (head.encode(), len(body), body)
        exchange = Exchange(receiver)
        while self._idle:
            connection = self._idle.pop()
            if (
                not connection.transport.is_closing()
                and time.monotonic() - connection.heard_at < _IDLE_SECONDS
            ):
                connection.send(exchange, request)
                return exchange
            connection.transport.close()
        exchange.connecting = asyncio.create_task(self._connect(exchange, request))
        return exchange

    def drop_stale(self) -> None:
        """Call this every few seconds."""
        now = time.monotonic()
        while self._idle and now - self._idle[0].heard_at > _IDLE_SECONDS:
            self._idle.popleft().transport.close()
        for connection in [one for one in self._connections if now - one.heard_at > _SILENCE_SECONDS]:
            connection.fail(f"it sent nothing for {_SILENCE_SECONDS} s")

    def close(self) -> None:
        for connection in list(self._connections):
            connection.fail("the server is stopping")

    async def _connect(self, exchange: Exchange, request: bytes) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self._idle.append, self._connections.discard),
                    *self._address,
                    ssl=self._tls,
                )
        except OSError as error:
            return exchange.end(ExchangeError(f"cannot connect: {str(error) or 'no answer'}"))
        if connection.transport.is_closing():
            return exchange.end(ExchangeError("it closed the connection"))
        self._connections.add(connection)
        return connection.send(exchange, request)


def _lines(headers: Mapping[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
