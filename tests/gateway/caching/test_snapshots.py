"""Leases on a model that resumes only from snapshots: the cases that people meet."""

import pytest

from saltgate.billing.cache_advice.report import AdviceInputs
from saltgate.billing.caching.repository import list_leases
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import PageRequest
from tests.support.backends import LeasingBackend, begin

MANUAL, SNAPSHOT = "m" * 1000, 300


class Traffic:
    def __init__(self, cluster, backend):
        self.cluster, self.books, self.backend = cluster, cluster.books, backend

    async def begin(self, caller, text, markers=(), **options):
        return await begin(self.cluster.workers[0], caller, text, markers, **options)

    async def send(self, caller, text, markers=(), **options):
        return await self.finish(await self.begin(caller, text, markers, **options))

    async def finish(self, reply):
        job = await self.backend.job_of(reply)
        job.start()
        job.finish()
        return (await reply.collect())[1].record

    async def leases(self):
        page = await self.books.do(list_leases, PageRequest(100))
        return sorted((one.start, one.stop, one.ttl) for one in page.data)

    async def advice(self, caller):
        return (
            await (await self.books.do(AdviceInputs.gather, caller.tenant.id, None, None)).advise()
        ).tenant


@pytest.fixture
async def traffic(new_cluster):
    backend = LeasingBackend(10, 10**6, SNAPSHOT)
    cluster = await new_cluster(lambda: {"m": backend})
    await cluster.books.price(min_cache_tokens=100, implicit_ttl="5m")
    return Traffic(cluster, backend)


async def test_a_conversation_holds_only_the_snapshots_of_its_last_ttl(traffic):
    caller = await traffic.cluster.caller()
    for turn in range(1, 9):
        traffic.books.advance(minutes=3)
        record = await traffic.send(caller, MANUAL + "t" * 30 * turn + "?" * 7, [(1000, "1h")], implicit=True)
    assert (record.tokens.cache_read, record.tokens.cache_write) == (1200, {"5m": 30})
    assert await traffic.leases() == [(0, 1000, "1h"), (0, 1170, "5m"), (0, 1200, "5m"), (0, 1230, "5m")]
    leased = await traffic.cluster.workers[0].leasing.store.leased("m", caller.tenant)
    assert leased.by_tenant == 1230 + 4 * SNAPSHOT


async def test_a_shared_start_without_a_snapshot_is_not_waited_for_and_the_miss_says_why(traffic):
    caller = await traffic.cluster.caller()
    first = await traffic.begin(caller, MANUAL + "a" * 55, implicit=True)
    await traffic.backend.job_of(first)
    await traffic.send(caller, MANUAL + "b" * 55, implicit=True)
    record = await traffic.finish(first)
    assert record.tokens.cache_write == {"5m": 1040}
    miss = (await traffic.send(caller, MANUAL + "c" * 55, implicit=True)).cache.miss
    assert (miss.reason, miss.message_index) == ("no_snapshot", 0)
    assert "shares 1000 tokens" in miss.message


async def test_an_unmarked_system_text_is_read_from_the_third_request_on(traffic):
    caller = await traffic.cluster.caller()
    records = [await traffic.send(caller, MANUAL + letter * 55, implicit=True) for letter in "abcd"]
    billed = [(one.tokens.cache_read, one.tokens.cache_write["5m"]) for one in records]
    assert billed == [(0, 1040), (0, 1040), (1000, 40), (1000, 40)]


async def test_advice_promises_only_what_markers_then_read(traffic):
    callers = {ttl: await traffic.cluster.caller() for ttl in (None, "5m", "1h")}
    for gap_minutes, text in [(0, "a" * 30), (2, "b" * 30), (2, "a" * 60), (4, "a" * 30), (20, "a" * 90)]:
        traffic.books.advance(minutes=gap_minutes)
        for ttl, caller in callers.items():
            markers = [(1000 + len(text), ttl)] if ttl else []
            await traffic.send(caller, MANUAL + text + "?" * 9, markers, implicit=False)
    advice = {ttl: await traffic.advice(caller) for ttl, caller in callers.items()}
    assert advice[None].replay.by_ttl == {ttl: advice[ttl].replay.paid for ttl in ("5m", "1h")}
    unread = advice["5m"].unread_writes
    assert (unread.tokens, unread.premium, unread.waiting_tokens) == (1060, Amount("0.000265"), 1090)
