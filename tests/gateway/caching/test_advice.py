import msgspec
import pytest

from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import Caller, NewKey
from saltgate.billing.cache_advice import report as advice
from saltgate.billing.cache_advice.report import AdviceInputs
from saltgate.billing.caching.repository import purge_cache
from saltgate.billing.core.amounts import encode_amount
from tests.support.backends import LeasingBackend, begin
from tests.support.sweeps import databases_in_turn

MANUAL, MEMO = "m" * 1000, "n" * 500


class Traffic:
    def __init__(self, cluster, backend):
        self.cluster, self.books, self.backend = cluster, cluster.books, backend

    async def send(self, caller, text, ttl, *, after_minutes=0):
        """Each prompt ends in 5 tokens of its own."""
        self.books.advance(minutes=after_minutes)
        reply = await begin(
            self.cluster.workers[0], caller, text + "?" * 5, [(len(text), ttl)] if ttl else []
        )
        job = await self.backend.job_of(reply)
        job.start()
        job.finish()
        await reply.collect()

    async def advice(self, caller, start=None):
        evidence = await self.books.do(AdviceInputs.gather, caller.tenant.id, start, None)
        return msgspec.to_builtins(await evidence.advise(), enc_hook=encode_amount)


@pytest.fixture
def start(new_cluster):
    async def start(**settings):
        backend = LeasingBackend(10, 10**6)
        cluster = await new_cluster(lambda: {"m": backend}, **settings)
        await cluster.books.price(min_cache_tokens=100)
        return Traffic(cluster, backend), await cluster.caller()

    return start


async def test_a_worked_example_for_a_tenant_and_each_key(start):
    traffic, first = await start()
    second = Caller(first.tenant, await traffic.books.do(issue_key, first.tenant.id, NewKey()))
    await traffic.send(await traffic.cluster.caller(), MANUAL, "5m")
    for gap in (0, 2, 20, 20):  # written, read, and written twice more
        await traffic.send(first, MANUAL, "5m", after_minutes=gap)
    await traffic.send(second, MANUAL[:400], "5m", after_minutes=1)
    await traffic.send(second, MEMO, "1h", after_minutes=10)
    report = await traffic.advice(first)

    assert report["keys"][first.key.id] == {
        "tokens": {"uncached": 20, "cache_read": 1000, "cache_write": {"5m": 3000}, "output": 8},
        "hit_rate": 0.2488,
        "read_savings": "0.0009",
        "write_premium": "0.00075",
        "net_savings": "0.00015",
        "unread_writes": {"tokens": 1600, "premium": "0.0004", "waiting_tokens": 0},
        "replay": {
            "prompts": 4,
            "paid": "0.00387",
            "without_cache": "0.00402",
            "by_ttl": {"5m": "0.00387", "1h": "0.00232"},
            "best_ttl": "1h",
        },
    }
    own = report["keys"][second.key.id]
    assert (own["net_savings"], own["unread_writes"]) == (
        "-0.00014",
        {"tokens": 0, "premium": "0", "waiting_tokens": 500},
    )
    assert (report["tenant"]["net_savings"], len(report["keys"])) == ("0.00001", 2)
    assert report["tenant"]["replay"]["by_ttl"] == {"5m": "0.004545", "1h": "0.00337"}

    traffic.books.advance(seconds=1)
    await traffic.books.do(purge_cache, first.tenant.id)
    unread = (await traffic.advice(first))["keys"][second.key.id]["unread_writes"]
    assert unread == {"tokens": 500, "premium": "0.0005", "waiting_tokens": 0}


@databases_in_turn
@pytest.mark.parametrize(("gap_minutes", "best"), [(4, "5m"), (5, "1h"), (60, None)])
async def test_traffic_without_markers_gets_the_cost_that_markers_then_have(start, gap_minutes, best):
    traffic, unmarked = await start()
    marking = {ttl: await traffic.cluster.caller() for ttl in ("5m", "1h")}
    for turn in range(1, 9):
        traffic.books.advance(minutes=gap_minutes)
        for ttl, caller in {None: unmarked, **marking}.items():
            await traffic.send(caller, MANUAL + "t" * 30 * turn, ttl)
    replay = (await traffic.advice(unmarked))["tenant"]["replay"]
    paid = {
        ttl: (await traffic.advice(caller))["tenant"]["replay"]["paid"] for ttl, caller in marking.items()
    }
    assert (replay["by_ttl"], replay["paid"], replay["best_ttl"]) == (paid, replay["without_cache"], best)


async def test_only_the_range_and_only_the_latest_prompts_are_replayed(start, monkeypatch):
    traffic, caller = await start()
    for _ in range(5):
        await traffic.send(caller, MANUAL, "1h", after_minutes=15)
    assert (await traffic.advice(caller, traffic.books.now))["tenant"]["hit_rate"] == 0.995
    monkeypatch.setattr(advice, "_PAGE_SIZE", 1)
    monkeypatch.setattr(advice, "MOST_PROMPTS", 2)
    report = await traffic.advice(caller)
    assert (report["tenant"]["replay"]["prompts"], report["replayed_from"]) == (2, "2027-01-15T13:00:00Z")


async def test_without_history_there_are_savings_and_no_replay(start):
    traffic, caller = await start(cache_history_days=0)
    for _ in range(2):
        await traffic.send(caller, MANUAL, "5m")
    whole = (await traffic.advice(caller))["tenant"]
    assert (whole["net_savings"], whole["replay"]["prompts"]) == ("0.00065", 0)
