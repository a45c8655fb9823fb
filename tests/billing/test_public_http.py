"""No test here opens a socket: the resolver and the transport beneath the check are stand-ins."""

from ipaddress import ip_address, ip_network

import httpx
import pytest

from saltgate.billing.core import public_http
from saltgate.billing.core.networks import address_in, may_reach, own_networks
from saltgate.billing.core.public_http import NotPublicError, PublicTransport, public_client

PUBLIC, PUBLIC_6 = "93.184.216.34", "2606:2800:220:1::1"
NOT_PUBLIC = {
    "this host": "0.0.0.0 0.1.2.3 127.0.0.1 127.255.255.254 :: ::1",
    "private": "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 fc00::1 fd00:ec2::254 fec0::1",
    "link-local": "169.254.169.254 fe80::1 fe80::1%eth0 2606:2800:220:1::1%eth0",
    "shared": "100.64.0.1 100.100.100.200 100.127.255.255 198.18.0.1 192.0.0.192 168.63.129.16",
    "multicast": "224.0.0.1 239.255.255.250 240.0.0.1 255.255.255.255 ff02::1 ff0e::1",
    "mapped": "::ffff:127.0.0.1 ::ffff:10.0.0.1 ::ffff:93.184.216.34 ::10.0.0.1 ::ffff:0:10.0.0.1",
    "translated": "64:ff9b::10.0.0.1 64:ff9b:1::a00:1 2002:7f00:1:: 192.88.99.1 2001:0:4136:e378::1",
    "spelled oddly": "2130706433 0x7f000001 0177.0.0.1 127.1 0x7f.1 0 127.0.0.1. 012.0.0.1 10.1",
}


@pytest.mark.parametrize("kind", NOT_PUBLIC)
def test_an_address_that_is_not_public_may_not_be_reached(kind):
    assert [host for host in NOT_PUBLIC[kind].split() if may_reach(address_in(host))] == []


def test_public_addresses_and_allowed_networks_may_be_reached_but_not_the_hosts_own():
    for host in (PUBLIC, PUBLIC_6, "172.32.0.1", "100.128.0.1", "223.255.255.1"):
        assert may_reach(ip_address(host))
        assert not may_reach(ip_address(host), own=[ip_network(host)])
    allowed = [ip_network("10.1.0.0/16")]
    hosts = "10.1.2.3", "10.2.0.1", "::ffff:10.1.2.3"
    assert [may_reach(ip_address(one), allowed=allowed) for one in hosts] == [True, False, False]
    assert ip_network("127.0.0.0/8") in own_networks()
    assert [address_in(name) for name in ("example.com", "1.example", "")] == [None] * 3


def client_with(*answers, down=()):
    """A client whose look-ups get `answers` in turn, and the requests that it would have sent."""
    sent, answers = [], iter(answers)

    async def resolver(_host):
        if not (hosts := next(answers)):
            raise OSError("no such name")
        return [ip_address(one) for one in hosts]

    def connect(request):
        sent.append(request)
        if request.url.host in down:
            raise httpx.ConnectError("refused")
        return httpx.Response(204)

    return httpx.AsyncClient(transport=PublicTransport((), resolver, httpx.MockTransport(connect))), sent


async def test_the_address_that_was_checked_is_the_one_connected_to():
    client, sent = client_with(["10.0.0.1", PUBLIC_6, PUBLIC], ["127.0.0.1"], down=[PUBLIC_6])
    await client.post("https://hooks.example:8443/a?b=1", content=b"body")
    assert [str(one.url) for one in sent] == [
        f"https://{host}:8443/a?b=1" for host in (f"[{PUBLIC_6}]", PUBLIC)
    ]
    assert (sent[1].headers["host"], sent[1].content) == ("hooks.example:8443", b"body")
    assert sent[1].extensions["sni_hostname"] == "hooks.example"
    with pytest.raises(NotPublicError):  # the name has moved since
        await client.post("https://hooks.example:8443/a?b=1")
    assert len(sent) == 2


async def test_a_private_name_an_unknown_one_and_the_hosts_own_fail_alike(monkeypatch):
    monkeypatch.setattr(public_http, "own_networks", lambda: [ip_network(PUBLIC)])
    client, sent = client_with(["10.0.0.1"], [], [PUBLIC])
    for host in ("db.internal", "unknown.internal", "own.example", "0x7f000001", "[::ffff:10.0.0.1]"):
        with pytest.raises(NotPublicError, match=r"^the host has no public address$"):
            await client.get(f"http://{host}/")
    assert sent == []


async def test_the_client_takes_no_proxy_from_the_environment_and_follows_no_redirect(monkeypatch):
    sent = []

    def connect(request):
        sent.append(request.url.host)
        return httpx.Response(307, headers={"location": "http://10.0.0.1/"})

    monkeypatch.setenv("ALL_PROXY", "unusable://proxy")  # a client that read it could not be made
    monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda **_: httpx.MockTransport(connect))
    assert (await public_client().get(f"http://{PUBLIC}/")).status_code == 307
    assert sent == [PUBLIC]
