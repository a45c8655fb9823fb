import asyncio
import json
from contextlib import AsyncExitStack
from datetime import timedelta

from saltgate.billing.content.batches import files, service
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.gateway.backends.upstream.backend import UpstreamBackend
from saltgate.gateway.batches import runner
from tests.support.books import Books
from tests.support.cluster import Cluster, eventually
from tests.support.upstream import Whole, like_vllm


async def test_batches_that_cannot_end_give_way_to_other_tenants(
    migrated_url, tmp_path, upstream, monkeypatch
):
    monkeypatch.setattr(runner, "MOST_TENANTS", 1)
    monkeypatch.setattr(runner, "TURN_SECONDS", 0.4)
    upstream.script = lambda call: Whole(429, {}) if call.body["prompt"] == "stuck" else like_vllm(call)
    books = Books(migrated_url)
    await books.price()

    async def submit(prompt):
        async def content():
            yield json.dumps({"custom_id": "a", "body": {"model": "m", "prompt": prompt}}).encode()

        caller = await cluster.caller()
        file = await files.store_upload(books.database, caller.tenant.id, "a", content(), timedelta(days=1))
        return await books.do(service.create_batch, caller, file.id, "/v1/completions", {}, 3600)

    async def completed(batch):
        books.advance(milliseconds=20)
        await asyncio.sleep(0.02)
        return (await books.do(service.get_batch, batch.tenant_id, batch.id)).totals.completed

    async with AsyncExitStack() as stack:
        stack.push_async_callback(books.database.close)
        backend = UpstreamBackend("m", UpstreamConfig(url=upstream.url, model="m"), None)
        cluster = Cluster(stack, books, None, tmp_path, lambda: {"m": backend})
        await stack.enter_async_context(
            runner.BatchRunner(await cluster.start("one", shared=False)).running()
        )
        stuck = await submit("stuck")
        await eventually(lambda: upstream.calls)
        later = await submit("fine")
        await eventually(lambda: completed(later))
        upstream.script = like_vllm
        await eventually(lambda: completed(stuck))
