"""Leases while things go wrong, with a backend whose every move the test makes."""

import asyncio
from datetime import timedelta

import pytest
from msgspec.structs import replace

from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.caching.repository import (
    delete_some_expired_leases,
    list_grants,
    list_leases,
    list_uses,
    purge_cache,
)
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering import recorder
from saltgate.billing.metering.repository import get_record
from saltgate.billing.prices.tokens import Tokens
from saltgate.gateway.admission.operations import Admit, Find
from saltgate.gateway.errors import ApiError
from saltgate.gateway.telemetry import metrics
from tests.support.backends import LeasingBackend, begin
from tests.support.cluster import eventually

TEXT, MARKED = "a" * 40, [(32, "5m")]
WRITTEN, READ = Tokens(8, 0, {"5m": 32}, 2), Tokens(8, 32, {}, 2)

on_redis = pytest.mark.parametrize("new_database_url", ["postgresql"], indirect=True)


class Shop:
    def __init__(self, cluster, backend, caller):
        self.cluster, self.books, self.backend, self.caller = cluster, cluster.books, backend, caller

    async def begin(self, text=TEXT, worker=0, caller=None):
        return await begin(self.cluster.workers[worker], caller or self.caller, text, MARKED)

    async def prefilling(self, *arguments, **options):
        job = await self.backend.job_of(reply := await self.begin(*arguments, **options))
        job.start()
        return reply, job

    async def finish(self, reply):
        job = await self.backend.job_of(reply)
        job.start()
        job.finish()
        return (await reply.collect())[1]

    async def billed(self, *arguments, **options):
        return (await self.finish(await self.begin(*arguments, **options))).record.tokens


@pytest.fixture
async def shop(new_cluster):
    backend = LeasingBackend(16, 1000)
    cluster = await new_cluster(lambda: {"m": backend})
    await cluster.books.price(min_cache_tokens=16)
    return Shop(cluster, backend, await cluster.caller())


@pytest.mark.parametrize("fate", ["fail", "abort"])
async def test_if_the_writer_fails_or_leaves_one_of_those_who_wait_writes(shop, fate):
    _, job = await shop.prefilling()
    waiting = [await shop.begin(worker=-(index % 2)) for index in range(6)]
    getattr(job, fate)()
    billed = [one.record.tokens for one in await asyncio.gather(*map(shop.finish, waiting))]
    assert (billed.count(WRITTEN), billed.count(READ)) == (1, 5)


async def test_a_writer_that_leaves_between_its_prefill_and_its_first_token_has_what_it_pays_for(shop):
    reply, job = await shop.prefilling()
    job.abort(computed=len(TEXT))
    with pytest.raises(ApiError, match="cancelled"):
        await reply.collect()
    assert (await shop.books.do(get_record, reply.id)).tokens == replace(WRITTEN, output=0)
    assert await shop.billed() == READ


async def test_those_who_wait_read_as_soon_as_the_prefill_ends_however_long_it_took(shop):
    _, job = await shop.prefilling()
    early = await shop.begin(worker=-1)
    shop.books.advance(minutes=6)
    late = await shop.begin(worker=-1)
    job.end_prefill()
    assert [(await shop.finish(one)).record.tokens for one in (early, late)] == [READ, READ]
    shop.books.advance(minutes=5, milliseconds=-1)
    assert await shop.billed() == READ


async def test_a_read_asks_the_store_one_question_before_it_reaches_the_engine(shop, monkeypatch):
    await shop.billed()
    store, batches = shop.cluster.workers[0]._shards.of(shop.caller.tenant.id).store, []
    apply = store.apply
    monkeypatch.setattr(store, "apply", lambda batch: batches.append(batch) or apply(batch))
    assert await shop.billed() == READ
    asked = [{type(one) for one in batch.operations} & {Admit, Find} for batch in batches]
    assert [kinds for kinds in asked if kinds] == [{Admit, Find}]


async def test_a_client_that_leaves_while_it_waits_pays_nothing(shop):
    await shop.prefilling()
    (waiting := await shop.begin()).cancel()
    with pytest.raises(ApiError, match="cancelled"):
        await waiting.collect()
    record = await shop.books.do(get_record, waiting.id)
    assert (record.status, record.tokens, shop.backend.has_job(waiting)) == ("cancelled", Tokens(), False)


async def test_writers_at_once_fill_the_quota_exactly(shop):
    caller = await shop.cluster.caller(limits=TenantLimits(cache_tokens=5 * 32))
    replies = await asyncio.gather(*(shop.begin(f"{index:<40}", -(index % 2), caller) for index in range(20)))
    billed = [one.record.tokens for one in await asyncio.gather(*map(shop.finish, replies))]
    assert (billed.count(WRITTEN), billed.count(Tokens(40, output=2))) == (5, 15)


async def test_a_full_disk_declines_writes_but_not_renewals(shop):
    await shop.billed()
    shop.backend.occupancy = replace(shop.backend.occupancy, takes_writes=False)
    assert "disk is full" in (await shop.finish(await shop.begin("b" * 40))).record.cache.miss.message
    for _ in range(2):
        shop.books.advance(minutes=4)
        assert await shop.billed() == READ


@on_redis
async def test_an_emptied_redis_gets_back_leases_that_are_pending_or_not_yet_posted(shop):
    (_, decoding), (_, prefilling) = await shop.prefilling(), await shop.prefilling("b" * 40)
    decoding.end_prefill()
    await shop.cluster.workers[0]._shards.links[0].flush()
    shop.cluster.redis.run("FLUSHALL")
    await shop.cluster.recover()
    assert await shop.billed(worker=1) == READ
    waiting = await shop.begin("b" * 40, worker=1)
    await asyncio.sleep(0.1)
    prefilling.finish()
    assert (await shop.finish(waiting)).record.tokens == READ


@on_redis
async def test_an_old_snapshot_of_redis_gets_back_the_later_leases(shop):
    shop.cluster.redis.run("SAVE")
    await shop.billed()
    shop.cluster.redis.stop()
    shop.cluster.redis.start()
    await shop.cluster.recover()
    assert await shop.billed(worker=1) == READ


@on_redis
async def test_if_the_writers_worker_dies_one_who_waits_writes(shop):
    await shop.prefilling()
    waiting = await shop.begin(worker=1)
    await shop.cluster.kill(shop.cluster.workers[0])
    await shop.cluster.pass_time(15_000)
    assert (await shop.finish(waiting)).record.tokens == WRITTEN


async def test_a_lease_in_the_spool_outlives_its_worker(shop, monkeypatch):
    async def down(*_):
        raise OSError("down")

    with monkeypatch.context() as patch:
        for name in ("commit_usage", "replay"):
            patch.setattr(recorder, name, down)
        assert await shop.billed() == WRITTEN
        await shop.cluster.workers.pop(0).close()
    if shop.cluster.redis:
        shop.cluster.redis.run("FLUSHALL")
    await shop.cluster.start("one", shared=bool(shop.cluster.redis))
    assert await shop.billed(worker=-1) == READ


async def test_a_write_that_was_running_during_a_purge_leaves_no_lease(shop):
    reply, job = await shop.prefilling()
    tenant = await shop.books.do(purge_cache, shop.caller.tenant.id)
    await eventually(lambda: shop.backend.purged == {tenant.id: tenant.cache_epoch})
    await shop.cluster.refresh()
    job.finish()
    await reply.collect()
    assert (await shop.books.do(list_leases, PageRequest())).data == []
    assert (await shop.cluster.workers[0].leasing.store.leased("m", tenant)).by_tenant == 0
    assert await shop.billed() == WRITTEN


async def test_what_a_tenant_purged_meanwhile_does_not_count_as_lost(shop, monkeypatch):
    await shop.billed()
    losses, replies = [], [await shop.begin() for _ in range(2)]
    monkeypatch.setattr(metrics, "count", lambda _counter, _model, by: losses.append(by))
    for reply, job in [(one, await shop.backend.job_of(one)) for one in replies]:
        job.start(reused=0)
        job.finish()
        await reply.collect()
        await shop.books.do(purge_cache, shop.caller.tenant.id)
        await shop.cluster.refresh()
    assert losses == [32]


async def test_old_leases_and_history_are_deleted(shop):
    began = shop.books.now
    await shop.billed()

    async def left_after(**span):
        shop.books.advance(**span)
        await shop.books.do(delete_some_expired_leases, shop.books.now - timedelta(days=7))
        uses = await shop.books.do(list_uses, PageRequest(), shop.caller.tenant.id, began, shop.books.now)
        return len((await shop.books.do(list_grants, PageRequest())).data), len(uses.data)

    assert [await left_after(**span) for span in ({"minutes": 64}, {"minutes": 1}, {"days": 7})] == [
        (1, 1),
        (0, 1),
        (0, 0),
    ]
