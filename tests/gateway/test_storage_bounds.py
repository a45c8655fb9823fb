import json
from contextlib import AsyncExitStack, ExitStack
from datetime import timedelta

import pytest
from sqlalchemy import select

from saltgate.billing.caching.repository import cache_epochs, purge_cache
from saltgate.billing.content.batches import files, service
from saltgate.billing.metering import receipts, tables
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.engine.cache.files import BlockFiles, CachePartition
from saltgate.engine.cache.tiers import wall_clock_ms
from saltgate.gateway.backends.upstream.backend import UpstreamBackend
from saltgate.gateway.batches.job import BatchJob
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.dialects.routes import SERVE_BY_PATH
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.request import Origin
from tests.support.books import Books
from tests.support.cluster import Cluster

ROUTE, BODY = "/v1/completions", {"model": "m", "prompt": "Hi", "max_tokens": 4}


@pytest.fixture
async def cluster(migrated_url, tmp_path, upstream):
    books = Books(migrated_url)
    await books.price()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(books.database.close)
        backend = UpstreamBackend("m", UpstreamConfig(url=upstream.url, model="m"), None)
        cluster = Cluster(stack, books, None, tmp_path, lambda: {"m": backend})
        await cluster.restart()
        yield cluster


async def test_a_repeat_whose_reply_was_dropped_does_not_run_again(cluster, upstream, monkeypatch):
    origin = Origin(await cluster.caller(), "key", {})
    await (await SERVE_BY_PATH[ROUTE](cluster.workers[0], origin, dict(BODY))).whole()
    monkeypatch.setattr(receipts, "MOST_REPLY_BYTES", 1)
    await receipts.drop_excess_replies(cluster.books.database)
    with pytest.raises(ApiError) as refusal:
        await SERVE_BY_PATH[ROUTE](cluster.workers[0], origin, dict(BODY))
    assert (refusal.value.status, refusal.value.code) == (409, "idempotent_reply_dropped")


async def test_a_batch_ends_early_when_its_results_fill_the_tenants_storage(cluster, monkeypatch):
    books, caller = cluster.books, await cluster.caller()

    async def content():
        yield "\n".join(json.dumps({"custom_id": n, "body": BODY}) for n in range(50)).encode()

    file = await files.store_upload(books.database, caller.tenant.id, "a", content(), timedelta(days=1))
    monkeypatch.setattr(files, "MOST_BYTES_IN_ALL", 2 * file.size + 1)
    batch = await books.do(service.create_batch, caller, file.id, ROUTE, {}, 3600)
    while batch.status not in service.ENDED:
        await (job := BatchJob(cluster.workers[0], batch)).run()
        batch = job.batch

    errors = b"".join([part async for part in files.content_of(books.database, batch.error_file_id)])
    codes = [json.loads(line)["error"]["code"] for line in errors.splitlines()]
    assert (batch.status, [one.code for one in batch.problems]) == ("expired", ["storage_limit_exceeded"])
    assert codes == ["storage_limit_exceeded"] * (50 - batch.totals.completed)
    async with books.database.read() as tx:
        replies = (await tx.connection.scalars(select(tables.receipts.c.reply))).all()
    assert replies == [receipts.DROPPED_REPLY] * batch.totals.completed != []


async def test_a_purge_deletes_blocks_of_a_model_that_is_not_served(cluster, tmp_path):
    books = cluster.books
    purged, other = [(await books.caller()).tenant.id for _ in range(2)]
    epoch = (await books.do(purge_cache, purged)).cache_epoch
    with ExitStack() as stack:
        blocks = BlockFiles(CacheFolders(root := tmp_path / "cache").claim(stack, "m"), b"weights")
    old, *kept = CachePartition.of(purged, 0), CachePartition.of(purged, epoch), CachePartition.of(other, 0)
    for partition in (old, *kept):
        blocks.write(partition, bytes(32), b"block", wall_clock_ms() + 3_600_000)
    epochs = await books.do(cache_epochs)
    CacheFolders(root).sweep_others(lambda: epochs)
    assert {partition for partition, _, _ in blocks.scan()} == set(kept)
