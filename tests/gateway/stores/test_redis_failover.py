"""A Redis that lacks its latest writes, or is no longer the only primary. No worker may admit against it."""

import asyncio
import signal
import uuid
from contextlib import AsyncExitStack

import pytest

from harness.programs import running_redis, wait_for
from harness.redis_groups import running_sentinels
from saltgate.billing.caching.schemas import LeasedTokens
from saltgate.billing.core.errors import StoreError
from saltgate.gateway.admission import membership
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.redis_servers.program import Program
from saltgate.gateway.status import broadcast
from tests.gateway.admission.test_stores import ONE_SLOT, Worker, cap, coverage, prefix_of, writing
from tests.gateway.admission.test_workers import ONE_EACH, begin_held, status
from tests.gateway.stores.test_one_store import start
from tests.support.books import Books
from tests.support.cluster import Cluster, eventually
from tests.support.commands import said
from tests.support.forwarder import forwarding_to
from tests.support.server import serve_upstream
from tests.support.sweeps import only_on

FEW_RIGHTS = ["--user", "app", "on", ">hunter2", "~saltgate:*", "&saltgate:*", "+@all", "-@dangerous"]
ONE_A_MINUTE = {"request_rates": [op.Quota("rate", 1)]}


def as_app(url):
    return url.replace("//", "//app:hunter2@")


@pytest.fixture(params=["redis", "valkey"])
async def saved(request, redis_url):
    """A server that restarts from its snapshot, and a way to make workers for it."""
    program = request.getfixturevalue("valkey") if request.param == "valkey" else None
    async with AsyncExitStack() as stack:
        server, place = stack.enter_context(running_redis(*FEW_RIGHTS, program=program)), uuid.uuid4().hex

        def new_worker(name):
            stack.push_async_callback((store := RedisStore(as_app(server.url), place)).close)
            return Worker(store, name)

        yield server, new_worker


async def reconnect(worker):
    with pytest.raises(op.AdmissionStoreError):
        await worker.send()


@pytest.mark.parametrize("first_to_speak", ["two", "new"])
async def test_nobody_admits_before_the_worker_whose_hold_was_lost_is_back(saved, first_to_speak):
    server, new_worker = saved
    one, two, names = new_worker("one"), new_worker("two"), ["one", "two"]
    for worker in one, two:
        await worker.join(roster=names)
    server.run("SAVE")
    hold = one.hold(amount="1", caps=cap("1"))
    await one.send(op.Admit(hold, 0))
    server.stop()
    server.start()
    for worker in one, two:
        await reconnect(worker)
    first = two if first_to_speak == "two" else new_worker("new")
    await first.join(roster=names)
    assert (await first.admit(amount="1", caps=cap("1"))).decision == "closed"
    await two.join(roster=names)
    await one.join([hold], names)
    assert (await first.admit(amount="1", caps=cap("1"))).decision == "refused"


async def test_nothing_is_kept_of_a_snapshots_holds_rates_or_pending_leases(saved):
    server, new_worker = saved
    gone, one, prefix = new_worker("gone"), new_worker("one"), prefix_of(b"abcdef")
    for worker in gone, one:
        await worker.join()
    assert await gone.fits(**ONE_SLOT)
    await gone.send(op.Restored(), writing(gone, prefix))
    server.run("SAVE")
    await gone.send(op.AddToRate("rate", 1, gone.now_ms), op.Retire("gone"))
    server.stop()
    server.start()
    await reconnect(one)
    assert (await one.join(history=[op.AddToRate("rate", 1, one.now_ms)])).lacks_leases
    await one.send(op.Restored())
    assert (await one.fits(**ONE_SLOT), await one.fits(**ONE_A_MINUTE)) == (True, False)
    assert (await coverage(one, prefix)).leased == LeasedTokens()


async def test_a_new_connection_to_the_same_server_loses_nothing(saved):
    _, new_worker = saved
    await (one := new_worker("one")).join()
    assert await one.fits(**ONE_SLOT)
    identity = one.store.identity
    await one.store.close()
    assert ((await one.admit(**ONE_SLOT)).decision, one.store.identity) == ("refused", identity)


async def test_a_flush_of_scripts_costs_one_rebuilding_however_many_workers_come_back(saved):
    server, new_worker = saved
    workers, identities = [new_worker(name) for name in "abcd"], set()
    for worker in workers:
        await worker.join()
    server.run("SCRIPT", "FLUSH")
    await asyncio.gather(*(worker.send() for worker in workers[:2]))
    for worker in workers:
        outcome = await worker.join(roster="abcd")
        identities.add(worker.store.identity)
    assert (outcome.awaited, len(identities)) == ([], 1)


def copy_state(source, target):
    for key in source.run("KEYS", "saltgate:*"):
        target.run("RESTORE", key, "0", source.run("DUMP", key), "REPLACE")


@pytest.fixture
async def pair(redis_url):
    """Two servers, and two workers that have joined the first through an address that can be moved."""
    async with AsyncExitStack() as stack:
        old, new = (stack.enter_context(running_redis()) for _ in range(2))
        address = stack.enter_context(forwarding_to(old.port))
        workers = [Worker(RedisStore(f"redis://127.0.0.1:{address.port}", "place"), name) for name in "ab"]
        for worker in workers:
            stack.push_async_callback(worker.store.close)
            await worker.join()
        yield old, new, address, *workers


async def test_a_failover_behind_a_proxy_that_keeps_the_connection_is_noticed(pair):
    old, new, _, one, two = pair
    await RedisStore.check(new.url, "another installation")
    copy_state(old, new)
    assert await one.fits(amount="1", caps=cap("1"))
    two.store._server.call = (behind := RedisStore(new.url, "place").primaries).at(None).call
    assert (await two.send(op.Admit(two.hold(amount="1", caps=cap("1")), 0))).lost
    assert (await two.join(roster="ab")).awaited == ["a"]
    await behind.close()


async def test_failing_back_to_a_primary_that_kept_running_forgets_no_request(pair):
    old, new, address, *workers = pair
    for server, history in (new, []), (old, [op.AddToRate("rate", 1, workers[0].now_ms)]):
        address.target_port = server.port
        for worker in workers:
            await worker.store.close()
            await worker.join(roster="ab", history=history)
        assert await workers[0].fits(**ONE_A_MINUTE) == (server is new)


async def test_a_server_that_hangs_keeps_only_one_question_to_the_workers_waiting(redis_url, monkeypatch):
    monkeypatch.setattr(broadcast, "_ANSWER_SECONDS", 0.2)
    monkeypatch.setattr(broadcast, "_PING_SECONDS", 1.5)
    with running_redis() as server:
        asker = broadcast.Broadcast(server.url, "place", "one", bytes)
        listening = asyncio.create_task(asker.listen())

        async def is_answered():
            return (await asker.ask(b"")).is_complete

        await eventually(is_answered)
        server.process.send_signal(signal.SIGSTOP)
        assert not await is_answered()
        monkeypatch.setattr(broadcast, "_ANSWER_SECONDS", 60)
        assert not await asyncio.wait_for(is_answered(), 1)
        server.process.send_signal(signal.SIGCONT)
        await eventually(is_answered)
        listening.cancel()
        await asyncio.wait([listening])
        await asker.close()


async def test_a_trial_leaves_no_long_script_behind(saved):
    server, _ = saved
    sizes = []
    for place in "abc":
        await RedisStore.check(server.url, place)
        sizes.append(server.info("memory")["used_memory_scripts"])
    assert sizes[2] - sizes[0] < 2000


@pytest.fixture
async def cluster(migrated_url, tmp_path, monkeypatch, redis_url):
    monkeypatch.setattr(membership, "RENEW_SECONDS", 0.1)
    async with AsyncExitStack() as stack:
        books = Books(migrated_url)
        stack.push_async_callback(books.database.close)
        await books.price(ONE_EACH)
        yield Cluster(stack, books, None, tmp_path, None)
        await books.assert_reconciled()


@only_on("postgresql")
async def test_workers_on_two_primaries_do_not_retire_each_other(cluster):
    old, new = (cluster._stack.enter_context(running_redis()) for _ in range(2))
    names = [cluster._stack.enter_context(forwarding_to(old.port)) for _ in range(2)]
    one, two = [
        await start(cluster, f"host{n}", f"redis://127.0.0.1:{at.port}") for n, at in enumerate(names)
    ]
    caller = await cluster.caller(credit=1)
    names[1].target_port = new.port
    await two._shards.close()
    await eventually(lambda: two._shards.links[0].latest.awaited)
    running = await begin_held(one, caller)  # on the old primary, which still answers it
    for _ in range(5):
        cluster.books.advance(seconds=4)
        for worker in one, two:
            await worker._membership._registration.renew()
            await worker._shards.links[0].flush()
    for worker in one, two:
        await eventually(lambda worker=worker: worker._membership._split)
    assert await status(two, caller) == 503
    names[0].target_port = new.port  # and it leaves the old one, though its connection never broke
    await cluster.recover()
    assert await status(two, caller) == 402
    one.backends["m"].finish()
    await running.collect()


@pytest.fixture(scope="module")
def group(redis_url):
    with running_sentinels(*FEW_RIGHTS, timeout_ms=5000) as running:
        yield running


async def test_a_version_that_would_hide_lost_writes_stops_the_start(group, monkeypatch):
    monkeypatch.setattr(Program, "of", lambda _: asyncio.sleep(0, Program("redis", "6.2.6")))
    with pytest.raises(op.AdmissionStoreError, match=r"Redis 6\.2\.6 would hide"):
        await RedisStore.check(group.url, "place")
    await RedisStore.check(group.primary.url, "place")


def test_a_gateway_follows_sentinel_and_its_limits_outlast_lost_writes(group, run, upstream, tmp_path):
    url = as_app(group.url)
    output = said(run(f"doctor --port 0 --upstream m={upstream.url} --redis-url {url}"))
    assert "3 of 3 sentinels answer, with a quorum; replicas that work: 1" in output
    with serve_upstream(tmp_path, upstream, "--redis-url", url) as server:
        tenant, old = server.new_tenant(limits={"requests_per_minute": 3}), group.primary
        assert tenant.chat().status_code == 200
        group.stop_replicating(old)
        assert tenant.chat().status_code == 200
        new = group.fail_over()  # the old one goes on answering as a primary
        wait_for(lambda: new.run("PUBSUB", "CHANNELS", "saltgate:*") and server.is_ready())
        assert [tenant.chat().status_code for _ in range(2)] == [200, 429]
        assert server.admin("GET", "/health").json()["is_complete"]
        assert "hunter2" not in output + server.output
    group.resume_replicating(old)


@only_on("sqlite")
async def test_without_sentinels_a_worker_serves_on_until_the_database_is_gone_too(cluster, monkeypatch):
    monkeypatch.setattr(membership, "_ISOLATED_SECONDS", 1.5)
    group = cluster._stack.enter_context(running_sentinels(sentinels=1))
    worker, caller = await start(cluster, "one", group.url), await cluster.caller()
    group.sentinels[0].stop()
    await eventually(lambda: worker._shards.in_redis[0].primaries.unconfirmed_seconds > 2)
    await eventually(lambda: worker.is_ready)
    assert await status(worker, caller) == 200

    async def fail(*_):
        raise StoreError("the database is out of reach")

    for name in "renew", "register":
        monkeypatch.setattr(worker._membership._registration, name, fail)
    await eventually(lambda: not worker.is_ready)
    assert await asyncio.wait_for(status(worker, caller), 5) == 503
