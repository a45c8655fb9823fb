"""Which addresses a URL that a tenant names may lead to: the public internet's, and no others."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# Written out, since what `ipaddress` calls global differs between releases of Python.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        (
            "0.0.0.0/8",  # this host
            "10.0.0.0/8",
            "100.64.0.0/10",  # shared by carriers, and by clusters
            "127.0.0.0/8",
            "168.63.129.16/32",  # Azure's services for its own machines
            "169.254.0.0/16",  # link-local, with the clouds' metadata services
            "172.16.0.0/12",
            "192.0.0.0/24",  # protocol assignments
            "192.0.2.0/24",  # documentation
            "192.88.99.0/24",  # 6to4 relays
            "192.168.0.0/16",
            "198.18.0.0/15",  # benchmarks
            "198.51.100.0/24",  # documentation
            "203.0.113.0/24",  # documentation
            "224.0.0.0/3",  # multicast, reserved and broadcast
            "2001::/23",  # protocol assignments, with Teredo
            "2001:db8::/32",  # documentation
            "2002::/16",  # 6to4
            "3fff::/20",  # documentation
        ),
    )
)
# Loopback, local, multicast, mapped and NAT64 addresses all lie outside it.
_GLOBAL_UNICAST = IPv6Network("2000::/3")


def may_reach(address: Address, *, allowed: Iterable[Network] = (), own: Iterable[Network] = ()) -> bool:
    """Whether the address is in a network that the operator `allowed`, or is public and not in its `own`."""
    if any(address in network for network in allowed):
        return True
    if isinstance(address, IPv6Address) and (address.scope_id or address not in _GLOBAL_UNICAST):
        return False
    return not any(address in network for network in (*_NOT_PUBLIC, *own))


def address_in(host: str) -> Address | None:
    """The address that a URL's host spells, also as `127.1` or `0x7f000001` do, or `None` for a name."""
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host.removesuffix(".")))
    return None


def own_networks() -> list[Network]:
    """The networks that this host's interfaces are on. Their addresses may well look public."""
    import psutil

    return [
        _network(one.address, one.netmask)
        for interface in psutil.net_if_addrs().values()
        for one in interface
        if one.family in (socket.AF_INET, socket.AF_INET6)
    ]


def _network(address: str, netmask: str | None) -> Network:
    host = ip_address(address.partition("%")[0])
    length = int(ip_address(netmask)).bit_count() if netmask else 0
    return ip_network(f"{host}/{length or host.max_prefixlen}", strict=False)
