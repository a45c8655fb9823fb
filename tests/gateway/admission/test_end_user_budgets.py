"""End users' budgets, on one worker in memory and on two with Redis."""

import asyncio

import pytest
import redis

from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.accounts.playground_keys import playground_key
from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import StoreError
from saltgate.billing.metering import recorder
from saltgate.billing.metering.attribution.names import MOST_NAMES
from saltgate.billing.metering.end_user_budgets.service import remove_budget, set_budget, update_default
from saltgate.billing.metering.end_user_budgets.uses import list_spending
from saltgate.billing.operations.erasure import erase_end_user, erase_tenant
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.counters import unspent
from tests.gateway.admission.test_budgets import admit, move_to, refusal, served
from tests.support.cluster import eventually

ANN, BOB = "ann@example.com", "bob@example.com"


async def change(cluster, job, caller, **body):
    result = await cluster.books.send(job, caller.tenant.id, **body)
    await cluster.refresh()
    return result


async def budgeted(cluster, amount):
    await change(cluster, update_default, caller := await cluster.caller(), monthly_budget=amount)
    return caller


async def room(cluster, caller, end_user, worker=-1):
    return (await refusal(admit(cluster, caller, 1000, worker=worker, end_user=end_user))).room


def stored(cluster):
    """All that the store has, as text."""
    if not cluster.redis:
        return str(vars((store := cluster.workers[0]._shards.links[0].store)._loaded)) + str(vars(store))
    with redis.Redis.from_url(cluster.redis.url) as client:
        return str(client.hgetall(*client.keys("*admission*")))


async def test_a_budget_is_exact_with_fifty_at_once_and_after_a_restart_or_an_emptied_redis(cluster):
    caller = await cluster.caller()
    assert await served(cluster, caller, 3, end_user=ANN) == 3
    assert "end_user:" not in stored(cluster)
    await change(cluster, update_default, caller, monthly_budget="10")
    both = (served(cluster, caller, 50, end_user=name) for name in (ANN, BOB))
    assert await asyncio.gather(*both) == [7, 10]
    await change(cluster, set_budget, caller, end_user=ANN, monthly_budget="20")
    await cluster.restart()
    assert await served(cluster, caller, 4, end_user=ANN) == 4
    running = await admit(cluster, caller, 2, end_user=ANN)
    if cluster.redis:
        cluster.redis.run("FLUSHALL")
        await cluster.recover()
    assert [await served(cluster, caller, 50, end_user=name) for name in (ANN, BOB)] == [4, 0]
    await running.finish(1)
    [ann, bob] = await cluster.books.do(list_spending, caller.tenant.id, None, 10)
    assert (ann.end_user, ann.spent, ann.left, bob.left) == (ANN, Amount(19), Amount(1), Amount())
    assert await served(cluster, await budgeted(cluster, "10"), 12, end_user=ANN) == 10
    await move_to(cluster, "2027-02-01T00:00Z")
    assert await served(cluster, caller, 12, end_user=BOB) == 10


async def test_idle_end_users_leave_the_store_and_no_name_reaches_it_or_the_audit_log(cluster):
    caller = await budgeted(cluster, "5")
    await change(cluster, set_budget, caller, end_user=ANN, monthly_budget="6")
    running = await admit(cluster, caller, 2, end_user=ANN)
    assert ("end_user:" in stored(cluster), ANN in stored(cluster)) == (True, False)
    assert ANN not in str(await cluster.books.all(audit_events, AuditEvent))
    await running.finish(2)
    cluster.books.advance(milliseconds=op.IDLE_MS)
    await cluster.recover()
    assert "end_user:" not in stored(cluster)
    assert await served(cluster, caller, 10, end_user=ANN) == 4


async def test_usage_counts_while_it_waits_in_the_spool_and_after_its_worker_has_died(cluster, monkeypatch):
    async def fail(*_arguments):
        raise StoreError("it is down")

    caller, worker = await budgeted(cluster, "10"), cluster.workers[-1]
    with monkeypatch.context() as broken:
        broken.setattr(recorder, "commit_usage", fail)
        broken.setattr(recorder, "replay", fail)
        await (await admit(cluster, caller, 5, end_user=ANN)).finish(3)
        assert (worker._recorder.spooled_count, await room(cluster, caller, ANN, 0)) == (1, Amount(7))
    await eventually(lambda: not worker._recorder.spooled_count)
    await worker._shards.links[0].flush()
    assert await room(cluster, caller, ANN, 0) == Amount(7)
    if cluster.redis:
        request = await admit(cluster, caller, 6, end_user=ANN)
        await cluster.kill(worker)
        await cluster.books.post(request.record(4))  # and the store never hears of it
        assert await room(cluster, caller, ANN) == Amount(1)
        await cluster.pass_time(op.SILENCE_MS + 1000)
        await cluster.recover()
        assert await room(cluster, caller, ANN) == Amount(3)


async def test_a_budget_that_comes_back_counts_what_was_spent_without_one(cluster):
    caller = await cluster.caller()
    budget = await change(cluster, set_budget, caller, end_user=ANN, monthly_budget="10")
    assert [await served(cluster, caller, 2, end_user=name) for name in (ANN, BOB, None)] == [2, 2, 2]
    await cluster.books.do(remove_budget, caller.tenant.id, budget.id)
    await cluster.refresh()
    running = await admit(cluster, caller, end_user=ANN)
    assert await served(cluster, caller, 3, end_user=ANN) == 3
    await change(cluster, update_default, caller, monthly_budget="10")
    assert (await refusal(running.hold.grow(Amount(6)))).room == Amount(5)
    await running.hold.grow(Amount(5))
    refused = await refusal(admit(cluster, caller, tier="batch", end_user=ANN))
    assert (refused.status, refused.code, refused.room) == (402, "end_user_budget_exceeded", Amount())
    assert await cluster.books.do(unspent, caller, refused.budgets) == Amount(5)  # so a batch's line waits
    await change(cluster, set_budget, caller, end_user=ANN, monthly_budget=None)
    assert await served(cluster, caller, 20, end_user=ANN) == 20


async def test_no_budget_is_escaped_without_a_name_or_past_the_bound_on_names(cluster, monkeypatch):
    monkeypatch.setitem(MOST_NAMES, "end_user", 1)
    caller = await budgeted(cluster, "5")
    assert (await refusal(admit(cluster, caller))).code == "end_user_required"
    free = await admit(cluster, caller, 0)
    assert (await refusal(free.move_to("m", 1))).code == "end_user_required"
    playground = Caller(caller.tenant, await cluster.books.do(playground_key, caller.tenant.id, "Playground"))
    await cluster.refresh()
    assert await served(cluster, playground, 6) == 6
    await change(cluster, update_default, caller, allow_no_end_user=True)
    assert await served(cluster, caller, 6) == 6
    running = await admit(cluster, caller, 2, end_user=ANN)
    assert (await refusal(admit(cluster, caller, end_user=BOB))).code == "too_many_end_users"
    await change(cluster, set_budget, caller, end_user=BOB, monthly_budget="3")
    await running.finish(2)
    for expected in ([3, 3], [0, 0]):
        assert [await served(cluster, caller, 9, end_user=name) for name in (ANN, BOB)] == expected


async def test_erasure_takes_an_end_users_budget_and_spending_and_leaves_the_others_exact(cluster):
    caller, database = await budgeted(cluster, "5"), cluster.books.database
    for name in ANN, BOB:
        await change(cluster, set_budget, caller, end_user=name, monthly_budget="8")
        assert await served(cluster, caller, 2, end_user=name) == 2
    running = await admit(cluster, caller, 4, end_user=BOB)
    await erase_end_user(database, caller.tenant.id, ANN, "test")
    await cluster.refresh()
    assert [await room(cluster, caller, name) for name in (ANN, BOB)] == [Amount(5), Amount(2)]
    await running.finish(1)
    await erase_tenant(database, caller.tenant.id, "test")
    await cluster.refresh()
    assert await room(cluster, caller, BOB) == Amount(5)


@pytest.mark.parametrize(("erase", "whom"), [(erase_end_user, [ANN]), (erase_tenant, [])])
async def test_a_reply_that_grows_after_an_erasure_does_not_bring_the_name_back(cluster, erase, whom):
    caller = await budgeted(cluster, "5")
    running = await admit(cluster, caller, end_user=ANN)
    await erase(cluster.books.database, caller.tenant.id, *whom, "test")
    cluster.books.advance(seconds=1)
    await cluster.refresh()
    await running.hold.grow(Amount(2))
    await running.finish(2)
    assert await cluster.books.do(list_spending, caller.tenant.id, None, 10) == []
    assert [await served(cluster, caller, 9, end_user=ANN) for _ in range(2)] == [5, 0]


async def test_without_the_database_an_end_user_in_use_is_checked_and_another_is_refused(
    cluster, monkeypatch
):
    def fail(*_arguments):
        raise StoreError("it is down")

    caller = await budgeted(cluster, "2")
    await change(cluster, set_budget, caller, end_user=ANN, monthly_budget="3")
    await admit(cluster, caller, end_user=ANN)
    with monkeypatch.context() as broken:
        broken.setattr(cluster.workers[-1].database, "read", fail)
        assert await room(cluster, caller, ANN) == Amount(2)
        assert (await refusal(admit(cluster, caller, end_user=BOB))).status == 503
