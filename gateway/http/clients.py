"""Where a request comes from."""

import ipaddress
from collections.abc import Sequence
from functools import lru_cache

from litestar.types import Scope

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def client_of(scope: Scope, peer: str, proxies: Sequence[Network]) -> str:
    """The address of the nearest hop that is not one of the `proxies`. A client can forge any farther one."""
    forwarded = b",".join(value for name, value in scope["headers"] if name == b"x-forwarded-for")
    hops, client = forwarded.decode("latin-1").split(","), _parse(peer)
    while hops and client and any(client in proxy for proxy in proxies):
        if (client_before := _parse(hops.pop())) is None:
            break
        client = client_before
    return str(client or peer)


@lru_cache(1024)
def network_of(client: str) -> str:
    """The owner that a client counts as: its address, or for IPv6 the /64, since one host has all of that."""
    address = _parse(client)
    if isinstance(address, ipaddress.IPv6Address):
        return str(ipaddress.ip_network((int(address), 64), strict=False) if int(address) >> 64 else address)
    return str(address or client)


def _parse(text: str) -> Address | None:
    """The address in a hop, without the port that some proxies add. `None` if it is no address."""
    text = text.strip()
    host = text[1:].partition("]")[0] if text.startswith("[") else text
    try:
        address = ipaddress.ip_address(host.partition(":")[0] if host.count(":") == 1 else host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
