"""Two workers in one process, on PostgreSQL and Redis, with a clock that moves only when told to."""

import asyncio
import signal
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from harness import programs
from saltgate.billing.accounts.keys import rotate_key
from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.accounts.schemas import Rotation
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import StoreError
from saltgate.engine import SamplingParams
from saltgate.gateway.admission.operations import SILENCE_MS
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.request import InferenceRequest, Origin
from saltgate.gateway.store import migrate
from tests.support.backends import ScriptedBackend
from tests.support.books import Books
from tests.support.cluster import Cluster, eventually

ONE_EACH = {"input": "0", "cache_read": "0", "output": "1000000"}  # so a request costs 1


class Backend(ScriptedBackend):
    """Gives each job its one token at once, or on `finish` while it `holds`."""

    def __init__(self):
        self.holds, self.held = False, []

    def take(self, scripted):
        self.held.append(scripted)
        if not self.holds:
            self.finish()

    def finish(self):
        held, self.held, self.holds = self.held, [], False
        for scripted in held:
            scripted.computed = 2
            scripted.end(output=1)

    def abort(self, scripted):
        self.finish()


async def served(cluster, caller, requests):
    """How many of these are served, sent all at once and in turn to each worker."""
    sending = (status(cluster.workers[index % len(cluster.workers)], caller) for index in range(requests))
    statuses = await asyncio.gather(*sending)
    assert set(statuses) <= {200, 402, 429}
    return statuses.count(200)


async def begin(worker, caller, key=None):
    request = InferenceRequest(route="/", model="m", prompts=[[1, 2]], sampling=SamplingParams(max_tokens=1))
    return await worker.inference.start(Origin(worker.catalog.latest(caller), key, {}), request)


async def begin_held(worker, caller, key=None):
    worker.backends["m"].holds = True
    return await begin(worker, caller, key)


async def status(worker, caller, key=None):
    try:
        await (await begin(worker, caller, key)).collect()
    except ApiError as error:
        return error.status
    except StoreError:
        return 503
    return 200


async def is_served(worker, caller):
    return await status(worker, caller) == 200


@pytest.fixture(scope="module")
def own_postgres(postgres):
    with programs.running_postgres(fsync="off") as server:
        yield server


@pytest.fixture(scope="module")
def migrated(own_postgres):
    migrate(url := own_postgres.new_database())
    return url


@pytest.fixture
async def cluster(own_postgres, migrated, redis_url, tmp_path):
    async with AsyncExitStack() as stack:
        books = Books(own_postgres.new_database(copy_of=migrated))
        stack.push_async_callback(books.database.close)
        await books.price(ONE_EACH)
        cluster = Cluster(
            stack, books, stack.enter_context(programs.running_redis()), tmp_path, lambda: {"m": Backend()}
        )
        for host in ("one", "two"):
            await cluster.start(host)
        yield cluster
        await books.assert_reconciled()


async def test_credit_for_ten_serves_ten_of_fifty(cluster):
    caller = await cluster.caller(credit=10)
    assert (await served(cluster, caller, 50), await cluster.books.balance(caller)) == (10, "0")


async def test_ten_a_minute_are_ten_even_after_redis_is_emptied(cluster):
    caller = await cluster.caller(limits=TenantLimits(requests_per_minute=10))
    assert await served(cluster, caller, 40) == 10
    cluster.redis.run("FLUSHALL")
    await cluster.recover()
    assert await served(cluster, caller, 40) == 0
    cluster.books.advance(seconds=60)
    await cluster.recover()
    assert await served(cluster, caller, 40) == 10


@pytest.mark.parametrize("fault", ["emptied", "old snapshot", "restart", "restart in memory"])
async def test_seven_of_ten_spent_leave_three(cluster, fault):
    budget = {"monthly_budget": Amount(10)}
    callers = [
        await cluster.caller(**terms)
        for terms in ({"credit": 10}, {"limits": TenantLimits(**budget)}, {"key_limits": Limits(**budget)})
    ]
    cluster.redis.run("SAVE")
    assert [await served(cluster, caller, 7) for caller in callers] == [7] * 3
    if fault == "emptied":
        cluster.redis.run("FLUSHALL")
    elif fault == "old snapshot":
        cluster.redis.stop()
        cluster.redis.start()
    else:
        while cluster.workers:
            await cluster.workers.pop().close()
        await cluster.start("one", shared=fault == "restart")
    await cluster.recover()
    assert [await served(cluster, caller, 7) for caller in callers] == [3] * 3


async def test_a_budget_starts_afresh_with_the_month_and_a_request_counts_where_it_began(cluster):
    caller = await cluster.caller(limits=TenantLimits(monthly_budget=Amount(2)))
    cluster.books.now = datetime(2027, 2, 1, tzinfo=UTC) - timedelta(microseconds=1)
    await cluster.recover()
    running = await begin_held(cluster.workers[0], caller)
    assert [await status(cluster.workers[1], caller) for _ in range(2)] == [200, 402]
    cluster.books.advance(microseconds=1)
    cluster.workers[0].backends["m"].finish()
    await running.collect()
    assert await served(cluster, caller, 5) == 2


async def test_running_holds_are_rebuilt_before_an_emptied_redis_admits(cluster):
    one, two = cluster.workers
    caller = await cluster.caller(credit=1)
    running = await begin_held(one, caller)
    cluster.redis.run("FLUSHALL")
    assert await status(two, caller) in (402, 503)
    await cluster.recover()
    assert await status(two, caller) == 402
    one.backends["m"].finish()
    await running.collect()
    assert await cluster.books.balance(caller) == "0"


async def test_without_redis_new_requests_get_503_and_running_ones_are_billed(cluster):
    one, _ = cluster.workers
    caller = await cluster.caller(credit=3, limits=TenantLimits(concurrent_requests=1))
    running = await begin_held(one, caller)
    cluster.redis.stop()
    assert (await status(one, caller), one.is_ready) == (503, False)
    one.backends["m"].finish()
    await running.collect()
    assert await cluster.books.balance(caller) == "2"
    cluster.redis.start()
    await cluster.recover()
    assert [await status(one, caller) for _ in range(3)] == [200, 200, 402]


async def test_a_dead_workers_slot_and_hold_come_back_when_they_expire(cluster):
    one, two = cluster.workers
    caller = await cluster.caller(credit=1, limits=TenantLimits(concurrent_requests=1))
    await begin_held(one, caller)
    await cluster.kill(one)
    await cluster.pass_time(SILENCE_MS - 1)
    assert await status(two, caller) == 402
    cluster.books.advance(milliseconds=1)
    await eventually(lambda: is_served(two, caller))


async def test_a_worker_on_this_host_that_is_only_frozen_keeps_its_holds(cluster):
    frozen, caller = await cluster.start("two"), await cluster.caller(credit=1)
    await cluster.workers.pop(0).close()
    await begin_held(frozen, caller)
    cluster.workers.remove(frozen)
    async with frozen._shards.links[0]._exchanging:
        await cluster.pass_time(2 * SILENCE_MS)
        assert await status(cluster.workers[0], caller) == 402


async def test_a_redis_that_does_not_answer_gets_requests_a_quick_503(cluster):
    caller, [one, _] = await cluster.caller(), cluster.workers
    cluster.redis.process.send_signal(signal.SIGSTOP)
    await eventually(lambda: not one.is_ready)
    assert await asyncio.wait_for(status(one, caller), 2.5) == 503  # sooner than one more try at Redis
    cluster.redis.process.send_signal(signal.SIGCONT)
    await eventually(lambda: is_served(one, caller))


async def test_what_a_worker_committed_just_before_it_died_is_not_spent_again(cluster):
    one, two = cluster.workers
    caller = await cluster.caller(credit=2)
    await begin_held(one, caller)
    await cluster.kill(one)
    price = one.catalog.prices.in_force("m", caller.tenant, cluster.books.now)
    await cluster.books.post(cluster.books.record(caller, price, output=1))
    await cluster.start("one")  # which finds the dead worker's spool, and need not wait
    await eventually(
        lambda: not two._shards.links[0].latest.overdue and len(list(cluster._folder.rglob("*.spool"))) == 2
    )
    assert await served(cluster, caller, 5) == 1


async def test_spooled_usage_keeps_its_money_and_its_idempotency_key(cluster, own_postgres):
    one, two = cluster.workers
    caller = await cluster.caller(credit=10)
    running = await begin_held(one, caller, key="once")
    own_postgres.stop()
    one.backends["m"].finish()
    await running.collect()
    assert (await served(cluster, caller, 20), await status(two, caller, key="once")) == (9, 503)
    assert f"{running.id}/claim" in one._shards.links[0].holds
    await cluster.kill(one)
    own_postgres.start()
    await cluster.start("one")
    await eventually(
        lambda: len(list(cluster._folder.rglob("*.spool"))) == 2 and not two._shards.links[0].holds
    )
    assert (await served(cluster, caller, 5), await cluster.books.balance(caller)) == (0, "0")
    assert (await begin(two, caller, key="once")).id == running.id


async def test_a_client_at_its_limit_of_one_is_never_refused_for_its_own_last_request(cluster):
    caller = await cluster.caller(limits=TenantLimits(concurrent_requests=1))
    assert {await status(worker, caller) for worker in cluster.workers * 30} == {200}


async def test_suspension_and_rotation_reach_both_workers(cluster):
    caller = await cluster.caller()
    rotated = await cluster.books.do(rotate_key, caller.key.id, Rotation(overlap_seconds=5))
    await cluster.books.do(set_suspended, caller.tenant.id, suspended=True)
    for worker in cluster.workers:
        await eventually(lambda worker=worker: worker.catalog.latest(caller).tenant.suspended_at)
        assert worker.catalog.caller(rotated.secret) == worker.catalog.caller(caller.key.secret) is not None
    cluster.books.advance(seconds=5)
    assert [worker.catalog.caller(caller.key.secret) for worker in cluster.workers] == [None, None]
