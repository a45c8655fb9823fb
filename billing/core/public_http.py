"""The HTTP client for URLs that a tenant names. It cannot reach the operator's private network.

Import it on first use, since httpx is slow to load.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_address

import httpx

from saltgate.billing.core.networks import Address, Network, address_in, may_reach, own_networks

Resolver = Callable[[str], Awaitable[Sequence[Address]]]

_MOST_ADDRESSES_TRIED = 4
_LOOK_UP_SECONDS = 5  # less than callers wait, so that a slow name server fails as an unknown name does

# Threads of their own, so that a tenant's slow name server never holds up the look-up of the database.
_look_ups = ThreadPoolExecutor(64, "public-look-up")


class NotPublicError(httpx.ConnectError):
    """A host has no address that may be reached. A private name and an unknown one cannot be told apart."""

    def __init__(self) -> None:
        super().__init__("the host has no public address")


@cache
def tls_context() -> ssl.SSLContext:
    """Made once, since loading the certificates holds up the event loop for some 30 ms."""
    return httpx.create_ssl_context()


async def resolve(host: str) -> list[Address]:
    look_up = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_look_ups, look_up)
    return [ip_address(address[0]) for *_, address in found]


class PublicTransport(httpx.AsyncBaseTransport):
    """Looks a host up once, checks its addresses, and connects to one of those, never to the name.

    So a name that changes its address after the check gains nothing. The certificate must be the name's.
    """

    def __init__(
        self,
        allowed: Sequence[Network] = (),
        resolver: Resolver = resolve,
        inner: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._allowed = allowed
        self._resolver = resolver
        # None is kept open: it would be found by its address, and used for a name that it was not made for.
        self._inner = inner or httpx.AsyncHTTPTransport(
            verify=tls_context(), limits=httpx.Limits(max_keepalive_connections=0)
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        *others, last = await self._addresses(request)
        for address in others:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._inner.handle_async_request(_sent_to(address, request))
        return await self._inner.handle_async_request(_sent_to(last, request))

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def _addresses(self, request: httpx.Request) -> list[Address]:
        host = request.url.raw_host.decode()
        try:
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                found = [spelled] if (spelled := address_in(host)) else await self._resolver(host)
        except (OSError, ValueError):
            found = []
        own = own_networks()
        if reachable := [one for one in found if may_reach(one, allowed=self._allowed, own=own)]:
            return list(dict.fromkeys(reachable))[:_MOST_ADDRESSES_TRIED]
        raise NotPublicError


def public_client(allowed: Sequence[Network] = (), *, timeout: float = 10) -> httpx.AsyncClient:
    """A client that follows no redirect and takes no proxy or password from the environment.

    `timeout` is for each step. Bound the whole with `asyncio.timeout`, and what is read of an answer too.
    """
    transport = PublicTransport(allowed)
    return httpx.AsyncClient(transport=transport, timeout=timeout, follow_redirects=False, trust_env=False)


def _sent_to(address: Address, request: httpx.Request) -> httpx.Request:
    return httpx.Request(
        request.method,
        request.url.copy_with(host=str(address)),
        headers=request.headers,
        stream=request.stream,
        extensions={**request.extensions, "sni_hostname": request.url.raw_host.decode()},
    )
