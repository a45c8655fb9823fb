"""Servers on one database that do not share their limits. Only one of them may serve."""

import asyncio
import signal
from contextlib import AsyncExitStack, ExitStack

import msgspec
import psutil
import pytest

from harness.programs import running_redis, wait_for
from saltgate.billing.core.store import registry
from saltgate.billing.workers import registration
from saltgate.gateway.admission import membership
from saltgate.gateway.batches.runner import BatchRunner
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.services import Services
from tests.gateway.admission.test_workers import ONE_EACH, Backend, begin_held, served, status
from tests.support.books import Books
from tests.support.cluster import Cluster, eventually, fixed
from tests.support.server import Tenant, code_of, serve_upstream


@pytest.fixture
async def cluster(migrated_url, tmp_path, monkeypatch):
    monkeypatch.setattr("saltgate.gateway.services._START_SECONDS", 0.3)
    monkeypatch.setattr(membership, "RENEW_SECONDS", 0.1)
    async with AsyncExitStack() as stack:
        books = Books(migrated_url)
        stack.push_async_callback(books.database.close)
        await books.price(ONE_EACH)
        yield Cluster(stack, books, None, tmp_path, None)
        await books.assert_reconciled()


async def start(cluster, host, redis_url=None):
    config = GatewayConfig(
        database_url=cluster.books.url,
        redis_url=redis_url,
        data_dir=cluster._folder / host,
        models=fixed("m"),
    )
    worker = Services(config, "test", backends := {"m": Backend()}, lambda: cluster.books.now)
    worker.backends = backends
    await cluster._stack.enter_async_context(worker.running())
    cluster.workers.append(worker)
    await eventually(lambda: worker.is_ready or worker._membership._registration.is_waiting)
    return worker


@pytest.mark.parametrize("stores", ["memory memory", "memory redis", "redis memory", "redis other"])
async def test_the_second_serves_only_what_the_first_has_left(cluster, redis_url, stores):
    urls = {"memory": None}
    for name in {*stores.split()} - {"memory"}:
        urls[name] = cluster._stack.enter_context(running_redis()).url
    first, second = [await start(cluster, f"host{n}", urls[name]) for n, name in enumerate(stores.split())]
    caller = await cluster.caller(credit=10)
    assert [await status(first, caller, f"key {n}") for n in range(7)] == [200] * 7
    cluster.books.advance(seconds=10)
    assert [await status(second, caller, key) for key in (None, "new key")] == [503, 503]
    assert not second.is_ready
    await cluster.workers.pop(0).close()
    await eventually(lambda: second.is_ready)
    assert await status(second, caller, "key 0") == 200  # from its receipt, and free
    assert (await served(cluster, caller, 10), await cluster.books.balance(caller)) == (3, "0")


async def test_one_that_waits_leaves_batches_to_the_one_that_serves(cluster, monkeypatch):
    first, second = await start(cluster, "one"), await start(cluster, "two")
    takers = set()

    async def take_more(runner):
        takers.add(runner._services)

    monkeypatch.setattr(BatchRunner, "_claim_more", take_more)
    async with BatchRunner(second).running(), BatchRunner(first).running():
        await eventually(lambda: takers)
    assert takers == {first}


async def test_one_redis_by_two_names_is_one_store(cluster, redis_url):
    url = cluster._stack.enter_context(running_redis()).url
    workers = [await start(cluster, "one", url), await start(cluster, "two", f"{url}/0?client_name=two")]
    assert [worker.is_ready for worker in workers] == [True, True]


async def test_a_silent_server_on_another_host_is_waited_for_as_long_as_it_could_serve(cluster):
    first, second = await start(cluster, "one"), await start(cluster, "two")
    await cluster.kill(first)
    first._spool._path.unlink()  # as it looks from another host
    cluster.books.advance(seconds=GatewayConfig.database_grace_seconds + 4)
    await asyncio.sleep(0.6)
    assert not second.is_ready
    cluster.books.advance(seconds=1)
    await eventually(lambda: second.is_ready)


async def test_a_worker_of_the_first_release_is_waited_for_until_its_heartbeats_stop(cluster, redis_url):
    redis = cluster._stack.enter_context(running_redis())
    await (earlier := await start(cluster, "one", redis.url)).close()
    await cluster.books.do(registry.register, registry.RegisteredWorker("wrk_old", None, None, None, None))
    beat = msgspec.msgpack.encode({"wrk_old": {"serial": 9, "seen_ms": earlier._shards.links[0].now_ms()}})
    redis.run("HSET", f"saltgate:{earlier.installation_id}:admission:v2", "workers", beat)
    worker = await start(cluster, "two", redis.url)
    cluster.books.advance(seconds=14)
    await worker._membership.tend()
    assert (worker.is_ready, await cluster.books.do(registry.registered_ids)) == (False, ["wrk_old"])
    cluster.books.advance(seconds=1)
    await eventually(lambda: worker.is_ready)


async def test_one_that_was_taken_for_dead_stops_serving(cluster):
    first, second = await start(cluster, "one"), await start(cluster, "two")
    caller = await cluster.caller(credit=10)
    running = await begin_held(first, caller)
    async with first._shards.links[0]._exchanging:  # so that the second is the one to enrol
        await cluster.books.do(registry.deregister, [first.worker_id])
        await eventually(lambda: second.is_ready)
    await eventually(lambda: not first.is_ready)
    first.backends["m"].finish()
    await running.collect()
    assert (await status(first, caller), await cluster.books.balance(caller)) == (503, "9")


async def test_one_whose_enrolment_has_lapsed_enrols_again_before_it_admits(cluster, monkeypatch):
    worker = await start(cluster, "one")
    with monkeypatch.context() as patch:
        patch.setattr(registration.WorkerRegistration, "has_lapsed", True)
        patch.setattr(registration.WorkerRegistration, "register", lambda *_, **__: asyncio.sleep(0, False))
        await eventually(lambda: not worker.is_ready)
    await eventually(lambda: worker.is_ready)


def test_real_servers_say_why_and_take_over_after_a_stop_and_a_kill(upstream, tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db"

    def start(folder, **options):
        (tmp_path / folder).mkdir(exist_ok=True)
        return stack.enter_context(
            serve_upstream(tmp_path / folder, upstream, "--database-url", url, **options)
        )

    def kill(server):
        for process in (psutil.Process(server.process.pid), *server.children("spawn_main")):
            process.send_signal(signal.SIGKILL)

    with ExitStack() as stack:
        first = start("a")
        tenant = first.new_tenant(credit="1")
        second = start("b", until="Its log says why", admin_key=first.admin_key)
        at_second = Tenant(tenant.id, tenant.key_id, tenant.secret, second)
        assert second.output.count("another server uses this database") == 1
        assert (tenant.chat().status_code, code_of(at_second.chat())) == (200, (503, "limits_unavailable"))
        first.process.terminate()
        wait_for(second.is_ready)
        assert at_second.chat().status_code == 200
        kill(second)
        third = start("a", admin_key=first.admin_key)
        assert "another server" not in third.output
        assert len(Tenant(tenant.id, tenant.key_id, tenant.secret, third).records()) == 2
