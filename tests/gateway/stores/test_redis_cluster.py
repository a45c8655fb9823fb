"""Workers on a real Redis cluster, with three primaries and a replica for each."""

import asyncio
import itertools
import signal
import time
from contextlib import AsyncExitStack

import pytest

from harness.programs import wait_for
from harness.redis_groups import running_cluster
from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store import registry
from saltgate.gateway.admission import membership
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.store import migrate
from tests.gateway.admission.test_stores import Worker
from tests.gateway.admission.test_workers import ONE_EACH, Backend, begin_held, is_served, served, status
from tests.gateway.caching.test_failures import READ, WRITTEN, Shop
from tests.gateway.stores.test_one_store import start
from tests.gateway.stores.test_redis_failover import FEW_RIGHTS, as_app
from tests.support.backends import LeasingBackend
from tests.support.books import Books
from tests.support.cluster import Cluster, eventually
from tests.support.commands import said
from tests.support.console import new_user
from tests.support.server import serve_upstream


@pytest.fixture(scope="module")
def nodes(redis_url):
    """No node is taken for failed by itself, however slow the machine is."""
    with running_cluster(*FEW_RIGHTS, timeout_ms=60_000) as running:
        running.url = f"{as_app(running.url)}?shards=12"  # so that a primary has several
        yield running


@pytest.fixture(scope="module")
def migrated(postgres):
    migrate(url := postgres.new_database())
    return url


@pytest.fixture
async def cluster(postgres, migrated, nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(membership, "_SHARDED_BEAT_SECONDS", 0.25)
    for primary in nodes.primaries:
        primary.run("FLUSHALL")
    async with AsyncExitStack() as stack:
        books = Books(postgres.new_database(copy_of=migrated))
        stack.push_async_callback(books.database.close)
        await books.price(ONE_EACH)
        cluster = Cluster(stack, books, nodes, tmp_path, lambda: {"m": Backend()})
        for host in ("one", "two"):
            await cluster.start(host)
        await cluster.recover()
        yield cluster
        await books.assert_reconciled()


def store_of(cluster, caller):
    return cluster.workers[0]._shards.of(caller.tenant.id).store


async def caller_not_on(cluster, primary):
    while True:
        caller = await cluster.caller()
        if cluster.redis.primary_of(store_of(cluster, caller).slot) is not primary:
            return caller


def identities(worker):
    return [store.identity for store in worker._shards.in_redis]


async def test_limits_are_exact_in_every_shard_and_one_that_is_emptied_disturbs_no_other(cluster, nodes):
    seven = {"monthly_budget": Amount(7)}
    kinds = [{"credit": 7}, {"key_limits": Limits(**seven)}, {"limits": TenantLimits(requests_per_minute=7)}]
    kinds.append({"limits": TenantLimits(daily_budget=Amount(7))})
    callers = [await cluster.caller(**terms) for terms in kinds * 2]
    assert [await served(cluster, caller, 4) for caller in callers] == [4] * 8
    before, emptied = identities(cluster.workers[0]), store_of(cluster, callers[0])
    nodes.primary_of(emptied.slot).run("UNLINK", *emptied._keys)
    await cluster.start("three")
    await cluster.recover()
    assert sum(old != new for old, new in zip(before, identities(cluster.workers[0]), strict=True)) == 1
    assert await served(cluster, callers[0], 6) == 3
    for primary in nodes.primaries:
        primary.run("FLUSHALL")
    await cluster.recover()
    assert [await served(cluster, caller, 6) for caller in callers] == [0] + [3] * 7


async def test_leases_come_back_to_their_own_shards(cluster, nodes):
    backend = LeasingBackend(16, 1000)
    cluster._backends = lambda: {"m": backend}
    await cluster.books.price(min_cache_tokens=16)
    await cluster.restart()
    shops = [Shop(cluster, backend, await cluster.caller()) for _ in range(4)]
    assert [await shop.billed() for shop in shops] == [WRITTEN] * 4
    await cluster.restart()  # so that only the database has them
    for primary in nodes.primaries:
        primary.run("FLUSHALL")
    await cluster.recover()
    assert [await shop.billed(worker=1) for shop in shops] == [READ] * 4
    assert sum(len(one.run("KEYS", "*:due:*")) for one in nodes.primaries) == len(
        {store_of(cluster, shop.caller) for shop in shops}
    )


async def test_a_worker_with_another_number_of_shards_does_not_serve(cluster, nodes, monkeypatch):
    monkeypatch.setattr("saltgate.gateway.services._START_SECONDS", 0.3)
    other = await start(cluster, "three", nodes.url.replace("shards=12", "shards=6"))
    assert [worker.is_ready for worker in cluster.workers] == [True, True, False]
    assert await status(other, await cluster.caller()) == 503


async def test_moving_a_slot_under_load_costs_no_error_and_no_rebuilding(cluster, nodes):
    caller = await cluster.caller(limits=TenantLimits(requests_per_minute=10_000))
    store, before, statuses = store_of(cluster, caller), identities(cluster.workers[0]), []
    source = nodes.primary_of(store.slot)
    target = next(one for one in nodes.primaries if one is not source)

    async def keep_asking():
        for worker in itertools.cycle(cluster.workers):
            statuses.append(await status(worker, caller))

    load = asyncio.create_task(keep_asking())
    for node in target, source:
        for _ in nodes.moving_slot(store.slot, node):
            await asyncio.sleep(0.1)
        enough = len(statuses) + 4
        await eventually(lambda enough=enough: len(statuses) > enough)
    load.cancel()
    assert (set(statuses), identities(cluster.workers[0])) == ({200}, before)


async def test_a_slot_that_stays_half_moved_is_explained_and_one_that_moved_unseen_is_emptied(
    nodes, monkeypatch
):
    monkeypatch.setattr("saltgate.gateway.admission.redis._PAUSES", (0, 0, 0))
    idle, busy = (Worker(RedisStore(nodes.url, "moved"), name) for name in ("idle", "busy"))
    for worker in idle, busy:
        await worker.join()
    source = nodes.primary_of(slot := idle.store.slot)
    next(steps := nodes.moving_slot(slot, next(one for one in nodes.primaries if one is not source)))
    with pytest.raises(op.AdmissionStoreError, match=f"slot {slot} is half moved"):
        await busy.send()
    list(steps)
    idle.now_ms += 60_000  # time enough for the new node to take writes, and to lose them in a failover
    assert (await idle.send()).lost
    nodes.move_slot(slot, source)
    for worker in idle, busy:
        await worker.store.close()


async def test_a_node_that_hangs_keeps_no_other_shards_tenant_waiting(cluster, nodes):
    caller = await cluster.caller(credit=1)
    hung = nodes.primary_of(store_of(cluster, caller).slot)
    other, waits = await caller_not_on(cluster, hung), []
    hung.process.send_signal(signal.SIGSTOP)
    try:
        refused = asyncio.gather(*(status(worker, caller) for worker in cluster.workers))
        while not refused.done():
            for worker in cluster.workers:
                began = time.monotonic()
                assert await status(worker, other) == 200
                waits.append(time.monotonic() - began)
            await asyncio.sleep(0.2)
    finally:
        hung.process.send_signal(signal.SIGCONT)
    assert (await refused, max(waits) < 2) == ([503, 503], True)
    await cluster.recover()
    assert await served(cluster, caller, 2) == 1


async def test_a_worker_is_retired_only_from_the_shards_where_it_is_silent(cluster):
    one, two = cluster.workers
    caller = await cluster.caller(credit=1)
    await begin_held(one, caller)
    cut_off = one._shards.of(caller.tenant.id)
    async with cut_off._exchanging:
        for _ in range(4):
            cluster.books.advance(seconds=4)
            await one._membership._registration.renew()
            await asyncio.gather(*(link.flush() for link in cluster.links if link is not cut_off))
        await eventually(lambda: is_served(two, caller))
        assert one.worker_id in await cluster.books.do(registry.registered_ids)
    await cluster.kill(one)
    await cluster.pass_time(op.SILENCE_MS)
    await cluster.recover()
    assert await cluster.books.do(registry.registered_ids) == [two.worker_id]


def test_a_real_gateway_passes_the_doctor_and_serves(nodes, run, upstream, tmp_path):
    output = said(run(f"doctor --port 0 --upstream m={upstream.url} --redis-url {nodes.url}"))
    assert "the cluster's primaries have 4, 4, 4 of 12 shards" in output
    assert not any(primary.run("KEYS", "saltgate:doctor:*") for primary in nodes.primaries)
    with serve_upstream(tmp_path, upstream, "--redis-url", nodes.url) as server:
        tenants = [server.new_tenant(limits={"requests_per_minute": 2}) for _ in range(4)]
        assert [[one.chat().status_code for _ in range(3)] for one in tenants] == [[200, 200, 429]] * 4
        assert wait_for(lambda: server.admin("GET", "/health").json()["is_complete"])
        nodes.primaries[0].run("ACL", "SETUSER", "app", "-evalsha")
        wait_for(lambda: server.metrics()["saltgate_closed_shards",] == 4)
        page = new_user(server, "owner").get("/health").text
        assert ("Failing for some tenants" in page, "Closed shards: 0, 1, 2, 3" in page) == (True, True)
        assert server.is_ready()
        nodes.primaries[0].run("ACL", "SETUSER", "app", "+evalsha")
        assert "hunter2" not in output + server.output


def test_the_doctor_looks_at_every_primary_and_names_closed_shards(run, upstream, redis_url, monkeypatch):
    monkeypatch.setattr("saltgate.gateway.admission.redis._PAUSES", (0, 0, 0))
    with running_cluster(primaries=2, replicas=0) as nodes:
        second = nodes.servers[1]
        second.run("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        for node in nodes.servers:
            node.run("CLUSTER", "DELSLOTS", str(RedisStore(nodes.url, "place", 1).slot))
        output = said(run(f"doctor --port 0 --upstream m={upstream.url} --redis-url {nodes.url}"), 1)
    for words in (
        "of 3 shards, these are closed: 1. ",
        "1 of the cluster's slots have no node",
        "no replica could take over from 127.0.0.1:",
    ):
        assert words in output
    [eviction] = [line for line in output.splitlines() if "noeviction" in line]
    assert f":{second.port}: " in eviction


async def test_a_plain_url_for_a_cluster_is_told_the_right_one(nodes):
    for primary in nodes.primaries:
        with pytest.raises(op.AdmissionStoreError, match=r"must begin with redis\+cluster://"):
            await RedisStore.check(primary.url, "place")


async def test_a_failover_that_loses_a_hold_closes_only_its_own_shards(cluster, nodes):
    one, two = cluster.workers
    caller = await cluster.caller(credit=1)
    old = nodes.primary_of(store_of(cluster, caller).slot)
    other, [replica] = await caller_not_on(cluster, old), nodes.replicas_of(old)
    await asyncio.to_thread(nodes.stop_replicating, old)
    running = await begin_held(one, caller)
    async with one._shards.of(caller.tenant.id)._exchanging:  # so that it cannot tell what was lost
        old.stop()
        await eventually(lambda: len(two._shards.closed) == 4)
        assert (await status(two, caller), await status(two, other)) == (503, 200)
        assert (two.is_ready, two._own_health().closed_shards) == (True, two._shards.closed)
        replica.run("CLUSTER", "FAILOVER", "TAKEOVER")
        await eventually(
            lambda: len(two._shards.closed) == 1 and two._shards.of(caller.tenant.id).latest.awaited
        )
        assert (await status(two, caller), await status(two, other)) == (503, 200)
    await cluster.recover()
    assert await status(two, caller) == 402
    one.backends["m"].finish()
    await running.collect()

    async def both_answer():
        health = await two.status.health()
        return health.is_complete and len(health.workers) == 2

    await eventually(both_answer)
    old.start()
    await asyncio.to_thread(nodes.wait_until_whole)
    await asyncio.to_thread(nodes.wait_until_replicated, replica)
