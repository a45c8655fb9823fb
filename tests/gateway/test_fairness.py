import asyncio
import ipaddress
import random
import time

import pytest

from saltgate.engine.scheduler.fair_limit import FairLimit
from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness import requester
from saltgate.gateway.fairness.budget import TimeBudget
from saltgate.gateway.fairness.queue import FairQueue
from saltgate.gateway.fairness.queues import THREADS, WorkQueues
from saltgate.gateway.fairness.requester import Requester
from saltgate.gateway.http.clients import client_of, network_of

RATE = 0.25


def take_all(shares, owner):
    taken = 0
    while shares.has_room(owner, 1):
        shares.take(owner, 1)
        taken += 1
    return taken


def test_one_owner_gets_most_and_thirty_greedy_ones_leave_room_for_another():
    shares = FairLimit(4096)
    taken = [take_all(shares, f"owner {number}") for number in range(31)]
    assert (taken[:2], taken[-1]) == ([2688, 672], 16)
    for number, amount in enumerate(taken):
        shares.give_back(f"owner {number}", amount)
    assert take_all(shares, "next") == 2688


@pytest.mark.parametrize("total", [1, 2, 7, 64, 1000])
def test_shares_never_pass_their_total(total):
    shares, chance, held = FairLimit(total), random.Random(total), []
    for _ in range(2000):
        owner, amount = chance.choice("abcde"), chance.randint(1, 1 + total // 9)
        if shares.has_room(owner, amount):
            shares.take(owner, amount)
            held.append((owner, amount))
        elif held:
            shares.give_back(*held.pop(chance.randrange(len(held))))
        assert sum(amount for _, amount in held) <= total


async def test_owners_take_turns_however_many_each_has_waiting():
    queue, order = FairQueue(1, 1), []

    async def work(owner, rank):
        turn = await queue.acquire(owner, rank, None, None)
        order.append(owner)
        await asyncio.sleep(0)
        turn.release()

    await asyncio.gather(*map(work, "aaaabbc", range(7)))
    assert "".join(order) == "abcabaa"


async def test_a_wait_ends_with_a_refusal_that_says_whose_fault_it_is_and_keeps_nothing():
    queue, budget = FairQueue(1, 1), TimeBudget(rate=RATE, burst_seconds=1)
    budget.charge("spent", 1 + 100 * RATE)
    with pytest.raises(ApiError) as spent:
        await queue.acquire("spent", 0, budget, 0.01)
    assert (spent.value.status, spent.value.code) == (429, "share_exceeded")
    assert 90 < int(spent.value.headers["retry-after"]) <= 100
    turn = await queue.acquire("first", 0, budget, 0.01)
    with pytest.raises(ApiError) as behind:
        await queue.acquire("second", 0, budget, 0.01)
    assert (behind.value.status, behind.value.code) == (503, "overloaded")
    turn.release()
    (await queue.acquire("second", 0, budget, 0.01)).release()


@pytest.mark.parametrize("is_paid", [False, True])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_time_on_the_loop_or_in_a_thread_is_charged_unless_the_request_is_paid_for(is_paid, in_thread):
    def compute():
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass

    async def handle():
        await asyncio.sleep(0)
        await requester.current().in_thread(compute) if in_thread else compute()
        await asyncio.sleep(0)
        if is_paid:
            requester.current().exempt()
        await asyncio.sleep(0)
        return "done"

    budget = TimeBudget(rate=RATE, burst_seconds=0)
    budget.charge("a", 1000 * RATE)  # so that the clock cannot pay it off meanwhile
    budget._burst_seconds, before = 1001 * RATE, budget._full_at["a"]
    assert await Requester(WorkQueues(), "a", budget).run(handle()) == "done"
    charged = (budget._full_at["a"] - before) * RATE
    assert charged == pytest.approx(0, abs=1e-6) if is_paid else charged >= 0.05


async def test_a_backlog_of_paid_prompts_is_finished_oldest_first_and_not_refused(monkeypatch):
    monkeypatch.setattr(requester, "_PATIENCE_SECONDS", 0.5)
    queues, half_done, most = WorkQueues(), set(), 0
    queues.by_kind["long"] = FairQueue(8, 1)

    async def prepare(number):
        nonlocal most
        for _ in ("parse", "tokenize", "hash"):
            async with requester.current().turn("long"):
                half_done.add(number)
                await asyncio.sleep(0.005)
        requester.current().exempt()
        most = max(most, len(half_done))
        half_done.remove(number)

    await asyncio.gather(*(Requester(queues, "a", queues.for_prompts).run(prepare(n)) for n in range(60)))
    assert most == 2


async def test_quick_unpaid_requests_are_answered_later_once_they_have_had_their_share_of_the_loop():
    queues = WorkQueues()
    queues.for_the_loop.charge("flood", 10)
    flood, paid, other = (
        Requester(queues, owner, queues.for_prompts) for owner in ("flood", "flood", "other")
    )
    paid.exempt()
    answers = [asyncio.create_task(one.run(one.throttle())) for one in (flood, paid, other)]
    await asyncio.sleep(0)
    assert [one.done() for one in answers] == [False, True, True]
    answers[0].cancel()


async def test_a_flood_of_brief_requests_is_charged_while_its_answers_are_delayed():
    queues, answered = WorkQueues(), []
    queues.for_the_loop = TimeBudget(rate=0.001, burst_seconds=0.005)

    async def refuse():
        until = time.monotonic() + 0.0005
        while time.monotonic() < until:
            pass
        await requester.current().throttle()
        await asyncio.sleep(0)  # sending
        answered.append(True)

    flood = [asyncio.create_task(Requester(queues, "a", queues.for_prompts).run(refuse())) for _ in range(40)]
    for _ in range(5):
        await asyncio.sleep(0)
    assert len(answered) < 20
    for request in flood:
        request.cancel()
    await asyncio.wait(flood)


async def test_a_cancelled_request_gives_its_turn_back():
    queues = WorkQueues()

    async def hold(seconds):
        async with requester.current().turn("report"):
            await asyncio.sleep(seconds)

    first = asyncio.create_task(Requester(queues, "a", queues.for_reports).run(hold(600)))
    second = asyncio.create_task(Requester(queues, "a", queues.for_reports).run(hold(0)))
    await asyncio.sleep(0.01)
    assert not second.done()
    first.cancel()
    await second
    assert first.cancelled()


def test_tenants_cannot_take_all_the_threads():
    assert sum(queue._places._value for queue in WorkQueues().by_kind.values()) <= THREADS - 8


@pytest.mark.parametrize(
    ("peer", "forwarded", "client"),
    [
        ("192.0.2.1", ["1.1.1.1"], "192.0.2.1"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", ["1.1.1.1, 2.2.2.2"], "2.2.2.2"),
        ("::ffff:10.0.0.1", ["1.1.1.1", "2.2.2.2:4711 ,10.0.0.2"], "2.2.2.2"),
        ("10.0.0.1", ["[2001:db8::1]:80"], "2001:db8::1"),
        ("10.0.0.1", ["1.1.1.1, unknown"], "10.0.0.1"),
    ],
)
def test_the_client_is_the_nearest_hop_that_is_no_named_proxy(peer, forwarded, client):
    scope = {"headers": [(b"x-forwarded-for", one.encode()) for one in forwarded]}
    assert client_of(scope, peer, [ipaddress.ip_network("10.0.0.0/8")]) == client


def test_an_ipv6_host_is_counted_by_its_network():
    addresses = ["2001:db8::1", "2001:db8::2", "::1", "::ffff:192.0.2.1"]
    assert list(map(network_of, addresses)) == ["2001:db8::/64", "2001:db8::/64", "::1", "192.0.2.1"]
