"""The directory of prefixes: in memory, on one Redis and on a cluster."""

import asyncio
import signal
import time
from contextlib import aclosing

import pytest

from harness.programs import free_port, running_redis
from harness.redis_groups import running_cluster
from saltgate.engine.cache.tiers import wall_clock_ms
from saltgate.gateway.backends.routing import redis_directory
from saltgate.gateway.backends.routing.directory import open_directory
from tests.support.cluster import eventually

SALT = b"salt"


class Gateway:
    def __init__(self, url, model="m"):
        self.directory = open_directory(url, "installation", model)

    def note(self, number, salt=SALT, **minutes):
        deadlines = {key.encode(): wall_clock_ms() + 60_000 * life for key, life in minutes.items()}
        self.directory.note(salt, number, deadlines)

    async def holders(self, keys, salt=SALT):
        return await self.directory.holders(salt, [key.encode() for key in keys])

    async def comes_to_see(self, keys, holders, salt=SALT):
        async def sees():
            return await self.holders(keys, salt) == holders

        await eventually(sees)

    async def aclose(self):
        await self.directory.close()


@pytest.fixture
def server(redis_url):
    with running_redis() as server:
        yield server


@pytest.mark.parametrize("place", ["memory", "a Redis that is down"])
async def test_a_gateway_knows_at_once_what_it_has_noted(place):
    url = None if place == "memory" else f"redis://127.0.0.1:{free_port()}"
    async with aclosing(Gateway(url)) as one:
        assert await one.holders("a") == [0]
        one.note(0, a=1)
        one.note(700, a=1, b=1)
        assert await one.holders("abc") == [1 | 1 << 700, 1 << 700, 0]


async def test_an_entry_has_every_gateways_holders_and_the_latest_deadline(server):
    async with aclosing(Gateway(server.url)) as one, aclosing(Gateway(server.url)) as two:
        one.note(0, a=64, b=16)
        await two.comes_to_see("ab", [1, 1])
        two.note(700, a=16, b=32)
        two.note(9, a=16, c=16)
        await one.comes_to_see("abcd", [1 | 1 << 9 | 1 << 700, 1 | 1 << 700, 1 << 9, 0])
    assert [round(server.run("TTL", key) / 60) for key in sorted(server.run("KEYS", "*"))] == [68, 34, 17]
    async with aclosing(Gateway(server.url, "other")) as other:
        assert await other.holders("a") == [0]


async def test_requests_share_commands_and_a_prefix_is_written_again_only_if_redis_lacks_it(server):
    def calls():
        counts = server.info("commandstats")
        return [counts.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("mget", "eval", "set")]

    async def request(number):
        await one.holders(["system", f"question{number}"])
        one.note(0, system=15, **{f"question{number}": 15})

    async with aclosing(Gateway(server.url)) as one, aclosing(Gateway(server.url)) as two:
        for first, writes in ((0, 21), (20, 20)):
            server.run("CONFIG", "RESETSTAT")
            await asyncio.gather(*map(request, range(first, first + 20)))
            assert calls()[0] == 1
            await two.comes_to_see([f"question{first}"], [1])
            assert calls()[1:] == [1, writes]
        server.run("FLUSHALL")
        await request(0)
        await two.comes_to_see(["system"], [1])


async def test_notes_that_are_flushed_do_not_wait_for_more(server, monkeypatch):
    monkeypatch.setattr(redis_directory, "_LINGER_SECONDS", 3600)
    async with aclosing(Gateway(server.url)) as one, aclosing(Gateway(server.url)) as two:
        for key in "ab":
            one.note(0, **{key: 15})
            one.directory.flush(b"another salt")
            assert [await two.holders(key) for _ in range(3)] == [[0]] * 3
            one.directory.flush(SALT)
            await two.comes_to_see(key, [1])


@pytest.mark.usefixtures("redis_url")
async def test_on_a_cluster_a_primary_that_hangs_costs_only_its_own_hints_and_one_short_wait(monkeypatch):
    monkeypatch.setattr(redis_directory, "_RETRY_SECONDS", 0.05)
    salts = [bytes([number]) for number in range(48)]
    with running_cluster(replicas=0, timeout_ms=60_000) as cluster:
        async with aclosing(Gateway(cluster.url)) as one, aclosing(Gateway(cluster.url)) as two:

            async def all_are_seen(key):
                for salt in salts:
                    one.note(0, salt, **{f"{key}{salt}": 15})
                    two.note(1, salt, **{f"{key}{salt}": 15})
                for salt in salts:
                    await two.comes_to_see([f"{key}{salt}"], [3], salt)

            async def only_its_hints_are_lost():
                found = await asyncio.gather(*(two.holders([f"before{salt}"], salt) for salt in salts))
                return (found.count([0]), found.count([3])) == (sizes[0], sum(sizes[1:]))

            await all_are_seen("before")
            sizes = [primary.run("DBSIZE") for primary in cluster.primaries]
            assert min(sizes) > 10
            (hanging := cluster.primaries[0].process).send_signal(signal.SIGSTOP)
            await eventually(only_its_hints_are_lost)
            monkeypatch.setattr(redis_directory, "_WAIT_SECONDS", 60)
            began = time.monotonic()
            assert await only_its_hints_are_lost()
            assert time.monotonic() - began < 0.9  # a wait would last until the client's timeout
            hanging.send_signal(signal.SIGCONT)
            await all_are_seen("after")
