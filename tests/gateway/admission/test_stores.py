"""The contract of an admission store, in memory and on Redis."""

import asyncio
import random
import uuid
from collections import Counter
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import redis
from msgspec.structs import replace

from saltgate.billing.caching.prefixes import Prefix, block_hashes_of, message_hashes_of
from saltgate.billing.caching.schemas import REMEMBERED_MS, Grant, LeasedTokens, LeaseSegment, LeaseSpan
from saltgate.billing.core.amounts import Amount
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.memory import MemoryStore
from saltgate.gateway.admission.operations import Cap, Hold, Quota, from_digits, to_digits
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.admission.script import STATE_VERSION

START_MS = 1_800_000_000_000
SNAPSHOT_TOKENS = {"hybrid": 6}


class Worker:
    def __init__(self, store, name):
        self.store, self.name, self.now_ms = store, name, START_MS
        self.applied = self.serial = 0

    async def send(self, *operations, join=None):
        self.serial += 1
        batch = op.OperationBatch(self.name, self.applied, self.serial, self.now_ms, list(operations), join)
        outcome = await self.store.apply(batch)
        self.applied = self.applied if outcome.lost else self.serial
        return outcome

    async def join(self, holds=(), roster=(), history=()):
        return await self.send(join=op.Join(list(holds), list(roster), list(history)))

    async def beat_for(self, span_ms):
        end_ms = self.now_ms + span_ms
        while self.now_ms < end_ms:
            self.now_ms = min(end_ms, self.now_ms + 1000)
            outcome = await self.send()
        return outcome

    def hold(self, name=None, amount="0", **limits):
        return Hold(id=name or uuid.uuid4().hex, admitted_ms=self.now_ms, amount=digits(amount), **limits)

    async def admit(self, name=None, **limits):
        hold = self.hold(name, **limits)
        return (await self.send(op.Admit(hold, hold.tokens))).verdicts[0]

    async def fits(self, name=None, **limits):
        return (await self.admit(name, **limits)).decision == "granted"


def digits(text):
    return to_digits(Amount(text))


def cap(limit):
    return [Cap("credit", digits(limit))]


ONE_SLOT = {"slots": [Quota("slot", 1)]}


@pytest.fixture(params=["memory", "redis", "valkey"])
async def store(request):
    url = None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")
    store = RedisStore(url, uuid.uuid4().hex) if url else MemoryStore()
    yield store
    await store.close()


@pytest.fixture
async def one(store):
    await (worker := Worker(store, "one")).join()
    return worker


@pytest.fixture
async def two(store):
    await (worker := Worker(store, "two")).join()
    return worker


async def test_ten_a_minute_are_ten_over_two_workers(one, two):
    rate = {"request_rates": [Quota("rate", 10)]}
    assert sum([await worker.fits(**rate) for worker in (one, two) * 20]) == 10
    one.now_ms += 59_999
    assert (await one.admit(**rate)).requests == [op.Reading(used=10, wait_ms=1, reset_ms=1)]
    one.now_ms += 1
    assert sum([await one.fits(**rate) for _ in range(20)]) == 10


async def test_no_sixty_seconds_hold_more_than_the_limit(one):
    chance, granted = random.Random(0), []
    for _ in range(400):
        one.now_ms += chance.choice([1, 300, 999, 5000])
        granted += [one.now_ms] * await one.fits(request_rates=[Quota("rate", 7)])
    assert len(granted) > 50
    assert min(last - first for first, last in zip(granted, granted[7:], strict=False)) >= 60_000


async def test_waiting_as_long_as_it_says_is_enough(one):
    rate = {"token_rates": [Quota("tokens", 100)]}
    await one.send(*(op.AddToRate("tokens", 30, START_MS - ago) for ago in (10_000, 50_000, 30_000)))
    [reading] = (await one.admit(tokens=50, **rate)).tokens
    assert reading == op.Reading(used=90, wait_ms=30_000, reset_ms=50_000)
    one.now_ms += reading.wait_ms
    assert [await one.fits(tokens=tokens, **rate) for tokens in (50, 21, 20)] == [True, False, True]


@pytest.mark.parametrize("seconds", [1, 50])
async def test_what_goes_past_a_rate_is_paid_back_at_that_rate(one, seconds):
    rate = {"token_rates": [Quota("tokens", 1000)]}
    for _ in range(seconds):
        one.now_ms += 1000
        await one.send(op.AddToRate("tokens", 20_000 // seconds, one.now_ms, limit=1000))
    [reading] = (await one.admit(tokens=1, **rate)).tokens
    assert (reading.used, one.now_ms + reading.wait_ms) == (20_000, START_MS + 1000 + 20 * 60_000)
    one.now_ms += reading.wait_ms - 1
    assert not await one.fits(tokens=1, **rate)
    one.now_ms += 1
    assert await one.fits("small", tokens=1, **rate)
    one.now_ms += reading.reset_ms - reading.wait_ms
    await one.send(op.Release("small"))
    assert await one.fits(tokens=1000, **rate)


async def test_replies_that_always_overshoot_get_no_more_than_the_rate(one):
    chance, tokens = random.Random(0), 0
    while one.now_ms < START_MS + 60 * 60_000:
        if await one.fits("reply", tokens=1, token_rates=[Quota("tokens", 1000)]):
            tokens += (size := chance.choice([10, 700, 1500]))
            await one.send(op.AddToRate("tokens", size, one.now_ms, limit=1000), op.Release("reply"))
        one.now_ms += chance.choice([500, 9000])
    assert 55_000 < tokens <= 61_500


@pytest.mark.parametrize("full", ["caps", "slots", "request_rates", "token_rates"])
async def test_a_request_refused_by_one_limit_uses_up_no_other(one, full):
    limits = {"caps": cap("1"), "request_rates": [Quota("r", 1)], "token_rates": [Quota("t", 5)], **ONE_SLOT}
    sizes = {"amount": "1", "tokens": 5}
    assert await one.fits(**sizes, **{full: limits[full]})
    assert not await one.fits(**sizes, **limits)
    assert await one.fits(**sizes, **{name: limit for name, limit in limits.items() if name != full})


async def test_money_is_exact_from_a_trillion_down_to_the_last_place(one):
    await one.send(op.RaiseTotals({"credit": digits("999999999999.999999998")}))
    credit = {"caps": cap("1000000000000")}
    assert [await one.fits(name, amount="0.000000001", **credit) for name in "abc"] == [True, True, False]
    assert not await one.fits(amount="1e-24", **credit)
    await one.send(op.Release("a"))
    assert from_digits(*(await one.admit(**credit)).committed) == Amount("999999999999.999999999")


async def test_spending_only_rises(one, two):
    await one.send(op.RaiseTotals({"credit": digits("7")}))
    await two.send(op.RaiseTotals({"credit": digits("5")}))
    assert [await one.fits(amount=amount, caps=cap("10")) for amount in ("3.01", "3")] == [False, True]


async def test_a_hold_grows_only_into_free_money_and_a_refusal_leaves_it_whole(one):
    await one.fits("a", amount="4", caps=cap("10"))
    await one.fits("b", amount="4", caps=cap("10"))
    grown = [op.Grow(one.hold("a", amount, caps=cap("10"))) for amount in ("7", "6")]
    refused, granted = (await one.send(*grown)).verdicts
    assert (refused, granted.decision) == (op.Verdict("refused", [digits("4")]), "granted")
    assert (await one.admit(caps=cap("10"))).committed == [digits("10")]


async def test_amending_frees_the_rest_and_revives_nothing(one):
    await one.fits("a", amount="10", caps=cap("10"), **ONE_SLOT)
    await one.send(*(op.Amend(one.hold(name, "1", caps=cap("10"))) for name in ("a", "released")))
    assert await one.fits(amount="9", caps=cap("10"), **ONE_SLOT)


async def test_a_silent_worker_is_overdue_unless_vouched_for_and_retiring_frees_its_holds(one, two):
    await two.fits(amount="1", caps=cap("1"), **ONE_SLOT)
    assert (await one.beat_for(op.SILENCE_MS - 1)).overdue == []
    await one.send(op.KeepAlive("two"))
    assert (await one.beat_for(op.SILENCE_MS - 1)).overdue == []
    one.now_ms += 1
    assert ((await one.send()).overdue, await one.fits(**ONE_SLOT)) == (["two"], False)
    await one.send(op.Retire("two"))
    assert await one.fits(amount="1", caps=cap("1"), **ONE_SLOT)


@pytest.mark.usefixtures("two")
async def test_nobody_is_overdue_for_the_time_that_the_store_itself_was_away(one):
    one.now_ms += 10 * op.SILENCE_MS
    assert (await one.send()).overdue == []
    assert (await one.beat_for(op.SILENCE_MS)).overdue == ["two"]


async def test_an_empty_store_stays_closed_until_the_whole_roster_has_joined(store):
    one, two = Worker(store, "one"), Worker(store, "two")
    history = [op.AddToRate("rate", 3, START_MS)]
    assert (await one.send()).lost
    await one.join(roster=["one", "two"], history=history)
    assert (await one.admit()).decision == "closed"
    running = two.hold(request_rates=[Quota("rate", 9)], **ONE_SLOT)
    await two.join([running], ["one", "two"], history)
    verdict = await one.admit(request_rates=[Quota("rate", 9)], **ONE_SLOT)
    assert (verdict.decision, verdict.requests[0].used) == ("refused", 4)


async def test_a_store_that_has_gone_back_in_time_awaits_everyone(one, two):
    one.applied = one.serial = 99
    assert (await one.send()).lost
    assert (await two.send()).lost
    assert (await one.join()).awaited == ["two"]
    assert (await two.join()).awaited == []


async def test_after_an_answer_is_lost_joining_replaces_the_holds_and_a_late_batch_does_nothing(one, two):
    before = one.applied
    await one.fits(**ONE_SLOT)
    one.applied = before
    late = op.OperationBatch("one", before, one.serial + 1, START_MS, [op.Admit(one.hold(**ONE_SLOT), 0)])
    one.serial += 1
    assert (await one.join()).awaited == []
    assert (await one.store.apply(late)).lost
    assert (await one.store.apply(replace(late, join=op.Join([], [], [])))).lost
    assert await two.fits(**ONE_SLOT)


def on_demand(limit, generation=0):
    return {"caps": [Cap("user", digits(limit), generation)]}


async def committed(worker, generation=0):
    """What the store has under the total that is loaded on demand, or `None` if it asks for it."""
    verdict = await worker.admit(**on_demand("0", generation))
    return None if verdict.decision == "unloaded" else str(from_digits(*verdict.committed))


async def test_a_loaded_total_has_what_was_posted_while_it_was_read_and_nothing_unwatched_is_kept(one, two):
    await two.send(op.RaiseTotals({}, {"user": digits("9")}), op.LoadTotal("user", digits("9")))
    await one.send(op.WatchTotal("user", 0))
    await two.send(op.RaiseTotals({}, {"user": digits("7")}), op.LoadTotal("user", digits("1")))
    assert await committed(one) is None
    await one.send(op.LoadTotal("user", digits("5")))
    assert await committed(two) == "7"
    assert await two.fits("running", amount="3", **on_demand("10"))
    assert await committed(one, generation=1) is None
    await one.send(op.WatchTotal("user", 1), op.LoadTotal("user", digits("1")))
    assert [await committed(one, generation=1), await committed(two)] == ["4", "4"]


@pytest.mark.parametrize("event", ["joins", "dies", "idles"])
async def test_a_total_that_may_be_wrong_is_loaded_again_and_a_read_from_before_is_ignored(one, two, event):
    await one.send(op.WatchTotal("user", 0), op.LoadTotal("user", digits("5")), op.WatchTotal("user", 0))
    await one.fits("running", amount="1", **on_demand("10"))
    one.now_ms += op.IDLE_MS * (event == "idles")
    await (two.join() if event == "joins" else one.send(*[op.Retire("two")] * (event == "dies")))
    grow = op.Grow(one.hold("running", "2", **on_demand("10")))
    assert (await one.send(op.LoadTotal("user", digits("5")), grow)).verdicts == [op.Verdict("unloaded")]
    await one.send(op.WatchTotal("user", 0), op.LoadTotal("user", digits("6")))
    assert await committed(one) == "7"


async def test_a_total_stays_while_it_is_in_use(one):
    await one.send(op.WatchTotal("user", 0), op.LoadTotal("user", digits("5")))
    for _ in range(4):
        one.now_ms += op.IDLE_MS - 1
        assert await committed(one) == "5"


async def test_the_oldest_total_goes_when_there_are_too_many(one):
    await one.send(op.WatchTotal("user", 0), op.LoadTotal("user", digits("5")))
    for start in range(1, op.MOST_LOADED, 10_000):
        await one.send(*(op.WatchTotal(str(n), 0) for n in range(start, min(start + 10_000, op.MOST_LOADED))))
    assert await committed(one) == "5"
    await one.send(op.WatchTotal("one more", 0))
    assert await committed(one) is None


def prefix_of(tokens, tenant="t", epoch=0, model="m"):
    salt = f"{tenant} {epoch}".encode()
    messages = message_hashes_of(
        ({"content": str(tokens[at : at + 3])} for at in range(0, min(len(tokens), 30), 3)), salt
    )
    return Prefix(
        tenant,
        epoch,
        model,
        2,
        block_hashes_of(list(tokens), salt, model, 2),
        messages,
        SNAPSHOT_TOKENS.get(model, 0),
    )


def writing(worker, prefix, start=0, snapshots=()):
    return op.Find(
        prefix, worker.hold(pending=op.Pending(prefix, start, snapshots)), LeasedTokens(10**6, 10**6)
    )


async def coverage(worker, prefix):
    return (await worker.send(op.Find(prefix))).verdicts[0].coverage


async def test_what_a_dead_worker_was_writing_is_free_again_once_the_leases_are_restored(one, two):
    prefix = prefix_of(b"abcdef")
    await one.send(op.Restored(), writing(one, prefix, 2))
    assert (await two.send(writing(two, prefix))).verdicts[0].decision == "refused"
    assert (await coverage(two, prefix)).leased == LeasedTokens(4, 4)
    assert (await two.send(op.Retire("one"))).lacks_leases
    assert await coverage(two, prefix) is None
    await two.send(op.Restored())
    assert (await coverage(two, prefix)).leased == LeasedTokens()


async def test_a_snapshot_counts_once_with_its_blocks_and_only_its_own_writer_is_in_the_way(one):
    prefix, other = (prefix_of(text, model="hybrid") for text in (b"abcdef", b"abcxyz"))
    early, late = (
        Grant(prefix, [LeaseSpan(at, at, ttl, START_MS + ttl * 1000)]) for at, ttl in ((2, 1), (4, 2))
    )
    outcome = await one.send(op.Restored(), late, early, late, op.Find(prefix))
    assert outcome.verdicts[1].coverage.leased == LeasedTokens(16, 16)
    assert (await coverage(one, other)).snapshots == [LeaseSegment(2, 0, 1, START_MS + 1000)]
    one.now_ms += 1000
    outcome = await one.send(*(writing(one, own, 0, (6,)) for own in (prefix, other, prefix)))
    assert [verdict.decision for verdict in outcome.verdicts] == ["granted", "granted", "refused"]
    assert [verdict.coverage.leased.by_tenant_in_model for verdict in outcome.verdicts] == [10, 18, 28]


@pytest.mark.parametrize("model", ["m", "hybrid"])
async def test_a_long_conversation_takes_redis_a_few_commands_and_leaves_nothing_behind(redis_url, model):
    worker = Worker(store := RedisStore(redis_url, name := uuid.uuid4().hex), "one")
    await worker.join()
    whole, client = prefix_of(range(2 * 8192), model=model), redis.Redis.from_url(redis_url)
    for stop in range(64, whole.tokens + 1, 64):
        worker.now_ms += 1
        snapshots = (stop,) if whole.snapshot_tokens else ()
        grant = Grant(
            whole.up_to(stop), [LeaseSpan(stop if snapshots else 0, stop, 60, worker.now_ms + 60_000)]
        )
        if stop == whole.tokens:
            client.config_resetstat()
        write = writing(worker, whole, stop - 64, snapshots)
        outcome = await worker.send(op.Restored(), op.Find(whole), write)
        await worker.send(grant, op.Release(write.hold.id))
    assert outcome.verdicts[1].coverage.segments[0] == LeaseSegment(stop - 64, 0, 60, worker.now_ms + 59_999)
    assert sum(one["calls"] for one in client.info("commandstats").values()) < 100
    worker.now_ms += 60_000 + REMEMBERED_MS
    await worker.send()
    fields = client.hkeys(f"saltgate:{name}:admission:v{STATE_VERSION}")
    assert (
        client.exists(f"saltgate:{name}:due:v{STATE_VERSION}"),
        [one for one in fields if b"run:" in one],
    ) == (0, [])
    await store.close()


@pytest.mark.parametrize("evicted", ["admission", "due"])
async def test_redis_cannot_lose_half_of_the_state_unnoticed(redis_url, evicted):
    worker = Worker(store := RedisStore(redis_url, name := uuid.uuid4().hex), "one")
    await worker.join()
    await worker.send(Grant(prefix_of(b"ab"), [LeaseSpan(0, 2, 1, START_MS + 1000)]))
    redis.Redis.from_url(redis_url).delete(f"saltgate:{name}:{evicted}:v{STATE_VERSION}")
    worker.now_ms += 2000
    assert (await worker.send()).lost
    assert (await worker.join()).lacks_leases
    await store.close()


def random_prefix(chance):
    tokens = chance.choices([0, 1], [6, 1], k=chance.randint(2, 16))
    return prefix_of(
        tokens,
        chance.choice("tu"),
        chance.choices([0, 1, 2], [20, 20, 1])[0],
        chance.choice(["m", "m", "n", "hybrid", "hybrid"]),
    )


def random_lease_operation(chance, now_ms, hold):
    prefix, ttl = random_prefix(chance), chance.choice([1, 10, 60])
    start, stop = sorted(chance.sample(range(0, prefix.tokens + 1, 2), 2))
    pending = op.Pending(prefix.up_to(stop), start)
    if prefix.snapshot_tokens:
        pending, start = op.Pending(pending.prefix, 0, (start, stop) if start else (stop,)), stop
    hold = replace(hold, pending=pending)
    most = LeasedTokens(*chance.choices([8, 100, 100], k=2))
    grant = Grant(
        prefix, [LeaseSpan(start, stop, ttl, now_ms + chance.choice([ttl * 1000, 400, -REMEMBERED_MS]))]
    )
    return chance.choice([op.Find(prefix), op.Find(prefix, hold, most), grant, grant, op.Restored()])


def random_hold(chance, now_ms, name):
    def some(prefix, limit):
        return [Quota(f"{prefix}{index}", chance.randint(1, limit)) for index in range(chance.randint(0, 2))]

    return Hold(
        id=name,
        admitted_ms=now_ms - chance.choice([0, 0, 1500, 7000, 70_000]),
        amount=random_amount(chance),
        caps=[Cap(f"c{index}", random_amount(chance, 16)) for index in range(chance.randint(0, 2))]
        + [Cap(chance.choice("de"), random_amount(chance, 16), chance.randint(0, 1))]
        * (chance.random() < 0.3),
        slots=some("s", 6),
        request_rates=some("r", 12),
        tokens=chance.randint(0, 50),
        token_rates=some("t", 10**3),
    )


def random_amount(chance, size=15):
    """Of up to so many figures before the point. Digits that are empty or full make carries."""
    lower = chance.choices([0, 1, 2**48 - 1, chance.getrandbits(48)], k=3)
    return op.Digits((chance.randint(0, 10 ** (size + 30) >> 144), *lower))


def random_operation(chance, now_ms):
    hold, worker = random_hold(chance, now_ms, str(chance.randrange(8))), chance.choice("abc")
    total, spent = chance.choice("de"), random_amount(chance, 14)
    choices = {
        6: [
            op.WatchTotal(total, chance.randint(0, 1)),
            op.LoadTotal(total, spent),
            op.RaiseTotals({}, {total: spent}),
        ],
        9: [random_lease_operation(chance, now_ms, hold)],
        0.05: [op.PurgeLeases(chance.choice("tu"), 1)],
        5: [op.Admit(hold, chance.randint(0, 50)), op.Release(hold.id)],
        2: [op.Grow(hold), op.Amend(hold), op.AddToRate("t0", chance.randint(0, 99), hold.admitted_ms)],
        1: [op.Move(hold, replace(hold, slots=hold.slots[1:], request_rates=hold.request_rates[1:]), 5)],
        1.5: [op.AmendTokens(hold)],
        0.1: [op.ForgetTotals(["c0", "c1"])],
        0.5: [op.AddToRate("t1", chance.randint(0, 150), hold.admitted_ms, chance.choice([200, 500]))],
        0.3: [op.RaiseTotals({"c0": random_amount(chance, 14)}), op.KeepAlive(worker), op.Retire(worker)],
    }
    return chance.choice(*chance.choices(list(choices.values()), list(choices)))


@pytest.mark.parametrize("server", ["redis", "valkey"])
async def test_the_twins_agree_on_random_batches(request, server):
    seen, url = Counter(), request.getfixturevalue(f"{server}_url")
    for seed in range(8):
        chance, now_ms = random.Random(seed), START_MS
        stores = MemoryStore(), RedisStore(url, uuid.uuid4().hex)
        workers = {name: [Worker(store, name) for store in stores] for name in "abc"}
        for _ in range(400):
            now_ms += chance.choice([0, 1, 400, 400, 3000, 6000]) + REMEMBERED_MS * (chance.random() < 0.01)
            twins = workers[chance.choice("abc")]
            operations = [random_operation(chance, now_ms) for _ in range(chance.randint(0, 9))]
            holds = [random_hold(chance, now_ms, str(name)) for name in range(chance.randint(0, 2))]
            for join in (None, op.Join(holds, ["a", "b"], [op.AddToRate("r0", 2, now_ms)])):
                outcomes = []
                for worker in twins:
                    worker.now_ms = now_ms
                    outcome = await worker.send(*operations, join=join)
                    outcomes.append(
                        replace(outcome, awaited=set(outcome.awaited), overdue=set(outcome.overdue))
                    )
                assert outcomes[0] == outcomes[1]
                seen.update([verdict.decision for verdict in outcome.verdicts], lost=outcome.lost)
                found = [verdict.coverage for verdict in outcome.verdicts if verdict.coverage]
                seen.update(
                    forks=sum(one.forks for one in found),
                    snapshots=sum(len(one.snapshots) > 1 for one in found),
                    leased=sum(one.leased.by_tenant > 0 for one in found),
                )
                if not outcome.lost:
                    break
        await stores[1].close()
    assert min(seen[kind] for kind in ("granted", "refused", "closed", "lost", "forks", "leased")) > 50, seen
    assert min(seen["snapshots"], seen["unloaded"]) > 30, seen


@pytest.mark.parametrize("options", ["", "?retry_on_timeout=true&decode_responses=true"])
async def test_a_batch_whose_answer_is_lost_is_not_sent_again(redis_url, options):
    lost = []

    async def relay_all_but_one_answer(client_reader, client):
        redis_reader, server = await asyncio.open_connection("127.0.0.1", urlsplit(redis_url).port)
        with closing(client), closing(server):
            while command := await client_reader.read(2**20):
                server.write(command)
                answer = await redis_reader.read(2**20)
                if b"unanswered" in command:
                    lost.append(answer)
                    break
                client.write(answer)

    await RedisStore.check(redis_url, place := uuid.uuid4().hex)  # which loads the script
    async with await asyncio.start_server(relay_all_but_one_answer, "127.0.0.1", 0) as relay:
        store = RedisStore(f"redis://127.0.0.1:{relay.sockets[0].getsockname()[1]}{options}", place)
        await (worker := Worker(store, "one")).join()
        with pytest.raises(op.AdmissionStoreError):
            await worker.admit("unanswered", **ONE_SLOT)
        assert len(lost) == 1
        assert (await worker.send()).lost  # over a new connection, to a store that did apply the batch
        await store.close()
