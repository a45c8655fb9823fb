"""The bills in docs/caching.md are what the product charges."""

import re
from datetime import timedelta

from tests.support.keeper import ScriptedKeeper, begin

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


async def test_each_row_of_the_table(new_cluster, pytestconfig):
    page = (pytestconfig.rootpath / "docs/caching.md").read_text(encoding="utf-8").replace(",", "")
    rows = re.findall(r"^\| (\d):(\d\d) \|.*?\| (\d+) \| (\d+) \| (.*?) \| (\S+) \|", page, re.MULTILINE)
    backend = ScriptedKeeper(16, 10**6)
    cluster = await new_cluster(lambda: {"m": backend})
    await cluster.books.price()
    caller, began = await cluster.caller(), cluster.books.now
    for index, ((hours, minutes, *bill), (text, markers)) in enumerate(zip(rows, REQUESTS, strict=True)):
        cluster.books.now = began + timedelta(hours=int(hours), minutes=int(minutes))
        reply = await begin(cluster.workers[0], caller, text.ljust(2100, str(index)), markers)
        job = await backend.job_of(reply)
        job.start()
        job.end_prefill()
        job.end(output=10)
        record = (await reply.collect())[1].record
        written = " ".join(f"{tokens} at {ttl}" for ttl, tokens in record.tokens.cache_write.items()) or "0"
        assert [str(record.tokens.uncached), str(record.tokens.cache_read), written, str(record.cost)] == bill
