"""The bills in docs/caching.md are what the product charges."""

import re
from datetime import timedelta

import pytest

from tests.support.backends import LeasingBackend, begin

MANUAL = "m" * 2048
REQUESTS = [
    (MANUAL, [(2048, "5m")]),
    (MANUAL, [(2048, "5m")]),
    (MANUAL[:1024], []),
    (MANUAL, [(2048, "5m")]),
    (MANUAL, [(2048, "1h")]),
    (MANUAL, [(2048, "1h"), (2100, "5m")]),
    (MANUAL, [(2048, "5m")]),
]
WITH_SNAPSHOTS = [
    (MANUAL, [(2048, "5m")]),
    (MANUAL[:1024], []),
    (MANUAL[:1024], [(1024, "5m")]),
    (MANUAL[:1024], []),
    (MANUAL, [(2048, "5m")]),
]
ROW = re.compile(r"^\| (\d):(\d\d) \|.*?\| (\d+) \| (\d+) \| (.*?) \| (\S+) \|(?: (\d+) \|)?", re.MULTILINE)


@pytest.mark.parametrize(
    ("heading", "requests", "snapshot_tokens"),
    [("Worked bills", REQUESTS, 0), ("Models with recurrent state", WITH_SNAPSHOTS, 1600)],
    ids=["blocks", "snapshots"],
)
async def test_each_row_of_the_table(new_cluster, pytestconfig, heading, requests, snapshot_tokens):
    page = (pytestconfig.rootpath / "docs/caching.md").read_text(encoding="utf-8").replace(",", "")
    rows = ROW.findall(page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0])
    backend = LeasingBackend(16, 10**6, snapshot_tokens)
    cluster = await new_cluster(lambda: {"m": backend})
    await cluster.books.price()
    caller, began, worker = await cluster.caller(), cluster.books.now, cluster.workers[0]
    for index, ((hours, minutes, *bill, used), (text, markers)) in enumerate(
        zip(rows, requests, strict=True)
    ):
        cluster.books.now = began + timedelta(hours=int(hours), minutes=int(minutes))
        reply = await begin(worker, caller, text.ljust(2100, str(index)), markers)
        job = await backend.job_of(reply)
        job.start()
        job.end_prefill()
        job.end(output=10)
        record = (await reply.collect())[1].record
        written = " ".join(f"{tokens} at {ttl}" for ttl, tokens in record.tokens.cache_write.items()) or "0"
        assert [str(record.tokens.uncached), str(record.tokens.cache_read), written, str(record.cost)] == bill
        if snapshot_tokens:
            assert (await worker.leasing.store.leased("m", caller.tenant)).by_tenant == int(used)
