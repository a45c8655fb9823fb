"""Daily and total budgets and the limits on each model, on one worker in memory and on two with Redis."""

import asyncio
from datetime import datetime, timedelta

import msgspec
import pytest
import redis

from saltgate.billing.accounts.keys import issue_key, update_key
from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.accounts.schemas import Caller, NewKey
from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.ids import new_id
from saltgate.billing.metering.budget_totals import read_totals
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.gateway.admission.hold import Demand
from saltgate.gateway.errors import ApiError
from tests.gateway.admission.conftest import OTHER

HOUR = 3600

at = datetime.fromisoformat


class Request:
    """An admitted request, whose every token costs 1."""

    def __init__(self, cluster, worker, caller, model, hold):
        self.books, self.worker, self.caller, self.model, self.hold = (
            cluster.books,
            worker,
            caller,
            model,
            hold,
        )
        self.admitted_at = cluster.books.now

    async def move_to(self, model, cost):
        await self.hold.move_to(model, Amount(cost))
        self.model = model

    def record(self, tokens):
        price = self.worker.catalog.prices.in_force(self.model, self.caller.tenant, self.admitted_at)
        record = self.books.record(self.caller, price, self.admitted_at, output=tokens)
        return msgspec.structs.replace(record, id=self.hold._hold.id, end_user=self.hold._demand.end_user)

    async def finish(self, tokens):
        record = self.record(tokens)
        self.hold.count_all(record)
        await self.hold.settle(record, is_posted=await self.worker._recorder.record(Posting(record)))
        await self.hold.release()
        await self.worker._shards.links[0].flush()


async def admit(
    cluster, caller, tokens=1, model="m", worker=-1, tier="default", is_open_ended=False, end_user=None
):
    worker, now = cluster.workers[worker % len(cluster.workers)], cluster.books.now
    demand = Demand(
        model=model,
        amount=Amount(tokens),
        prompt_tokens=0,
        output_tokens=tokens,
        tokens_needed=1,
        is_open_ended=is_open_ended,
        tier=tier,
        end_user=end_user,
    )
    hold = await worker._limiter.admit(new_id("req", now), worker.catalog.latest(caller), now, demand)
    return Request(cluster, worker, caller, model, hold)


async def served(cluster, caller, requests, model="m", end_user=None):
    """How many of these are served, sent all at once and in turn to each worker."""
    sending = (admit(cluster, caller, 1, model, index, end_user=end_user) for index in range(requests))
    outcomes = await asyncio.gather(*sending, return_exceptions=True)
    admitted = [one for one in outcomes if isinstance(one, Request)]
    assert {one.status for one in outcomes if one not in admitted} <= {402, 429}
    await asyncio.gather(*(one.finish(1) for one in admitted))
    return len(admitted)


async def refusal(attempt):
    with pytest.raises(ApiError) as refused:
        await attempt
    return refused.value


async def limited(cluster, owner="limits", **limits):
    schema = TenantLimits if owner == "limits" else Limits
    return await cluster.caller(**{owner: msgspec.convert(limits, schema, dec_hook=decode_amount)})


async def move_to(cluster, moment):
    cluster.books.now = at(moment)
    await cluster.refresh()


async def test_each_limit_is_exact_across_workers_a_restart_and_an_emptied_redis(cluster):
    kinds = [{name: 10} for name in ("daily_budget", "total_budget")] + [
        {"models": {"m": {name: 10}}}
        for name in ("daily_budget", "monthly_budget", "requests_per_minute", "tokens_per_minute")
    ]
    callers = [await limited(cluster, owner, **kind) for kind in kinds for owner in ("limits", "key_limits")]
    assert {await served(cluster, caller, 4) for caller in callers} == {4}
    await cluster.restart()
    assert {await served(cluster, caller, 3) for caller in callers} == {3}
    if cluster.redis:
        cluster.redis.run("FLUSHALL")
        await cluster.recover()
    assert {await served(cluster, caller, 8) for caller in callers} == {3}
    assert [await served(cluster, caller, 1, OTHER) for caller in callers] == [0] * 4 + [1] * 8


async def test_a_day_ends_at_midnight_in_the_billing_time_zone_and_a_request_counts_where_it_began(cluster):
    await cluster.books.send(update_settings, timezone="America/Los_Angeles")
    caller = await limited(cluster, daily_budget=2)
    await move_to(cluster, "2027-03-14T00:00-08:00")  # the clocks go forward
    running = await admit(cluster, caller, 2)
    refused = await refusal(admit(cluster, caller))
    assert (refused.status, refused.code) == (402, "budget_exceeded")
    assert refused.headers["retry-after"] == str(23 * HOUR)
    assert "only 0 of this tenant's daily budget is left" in str(refused)
    await move_to(cluster, "2027-03-14T23:59:59-07:00")
    assert await served(cluster, caller, 1) == 0
    await move_to(cluster, "2027-03-15T00:00-07:00")
    await running.finish(2)
    assert await served(cluster, caller, 5) == 2


async def test_a_new_budget_or_a_new_zone_counts_what_was_spent_before(cluster):
    books, caller = cluster.books, await cluster.caller()
    sibling = Caller(caller.tenant, await books.do(issue_key, caller.tenant.id, NewKey()))
    await move_to(cluster, "2027-01-15T22:00Z")
    assert await served(cluster, caller, 3) == 3
    await move_to(cluster, "2027-01-16T02:00Z")
    assert [await served(cluster, one, 2, OTHER) for one in (caller, sibling)] == [2, 2]
    for limits, room in (
        ({"daily_budget": "10"}, 8),
        ({"daily_budget": None, "total_budget": "10"}, 5),
        ({"total_budget": None, "models": {"m": {"monthly_budget": "10"}}}, 7),
        ({"models": {"m": {"daily_budget": "10"}}}, 10),
    ):
        await books.send(update_key, caller.key.id, limits=limits)
        await cluster.refresh()
        assert (await refusal(admit(cluster, caller, 11))).room == Amount(room)
    await books.send(update_tenant, caller.tenant.id, limits={"daily_budget": "10"})
    for zone, room in (("UTC", 6), ("America/Los_Angeles", 3)):
        await books.send(update_settings, timezone=zone)
        await cluster.refresh()
        assert (await refusal(admit(cluster, sibling, 11))).room == Amount(room)


async def test_a_refusal_names_the_budget_that_stays_in_the_way_longest(cluster):
    caller = await limited(
        cluster, "key_limits", daily_budget=1, total_budget=9, models={"m": {"monthly_budget": 5}}
    )
    for tokens, is_open_ended, named, hours in (
        (2, False, "daily budget", 12),
        (6, False, "monthly budget for 'm'", 16 * 24 + 12),
        (10, False, "total budget", None),
        (10, True, "daily budget", 12),
    ):
        refused = await refusal(admit(cluster, caller, tokens, is_open_ended=is_open_ended))
        assert (f"this key's {named} is left" in str(refused), refused.room) == (True, Amount(1))
        assert refused.headers.get("retry-after") == (hours and str(hours * HOUR))


async def test_what_was_spent_at_another_gateway_counts_until_its_period_ends(cluster):
    prior = {"budget": "monthly_budget", "amount": "8", "until": "2027-02-01T00:00:00Z"}
    caller = await limited(cluster, "key_limits", monthly_budget=10, prior_spend=[prior])
    assert await served(cluster, caller, 5) == 2
    await move_to(cluster, "2027-02-01T00:00Z")
    assert await served(cluster, caller, 12) == 10


async def test_a_plans_limits_on_a_model_apply_where_the_tenant_has_none_and_a_batch_takes_no_slot(cluster):
    defaults = {"m": {"daily_budget": "1", "concurrent_requests": 1}, OTHER: {"concurrent_requests": 2}}
    plan = await cluster.books.send(create_plan, name="Team", limits={"models": defaults})
    caller = await cluster.caller(plan_id=plan.id)
    await cluster.books.send(update_tenant, caller.tenant.id, limits={"models": {"m": {"daily_budget": "3"}}})
    await cluster.refresh()
    assert [await served(cluster, caller, 5, model) for model in ("m", OTHER)] == [1, 2]
    for _ in range(2):
        await admit(cluster, caller, model=OTHER)
    busy = await refusal(admit(cluster, caller, model=OTHER))
    assert f"This tenant is at its limit of 2 concurrent requests for '{OTHER}'." in str(busy)
    for _ in range(2):
        await admit(cluster, caller, tier="batch")
    assert (await refusal(admit(cluster, caller, tier="batch"))).status == 402


async def test_a_hold_grows_only_within_a_budget_that_was_set_while_it_ran(cluster):
    caller = await cluster.caller()
    assert await served(cluster, caller, 2) == 2
    running = await admit(cluster, caller)
    await cluster.books.send(update_key, caller.key.id, limits={"models": {"m": {"daily_budget": "5"}}})
    await cluster.refresh()
    assert (await refusal(running.hold.grow(Amount(4)))).room == Amount(3)
    await running.hold.grow(Amount(3))


async def test_a_moved_hold_leaves_one_model_for_another_and_counts_once_for_its_owner(cluster):
    each = {"concurrent_requests": 1, "daily_budget": 5, "tokens_per_minute": 50}
    models = {"m": each, OTHER: each | {"requests_per_minute": 1}}
    caller = await limited(
        cluster, requests_per_minute=3, concurrent_requests=2, daily_budget=9, models=models
    )
    first = await admit(cluster, caller, 5)
    first.hold.count_prompt(20)
    refused = await refusal(first.move_to(OTHER, 6))
    assert (refused.room, await served(cluster, caller, 1)) == (Amount(5), 0)

    await first.move_to(OTHER, 4)
    assert [(one.unit, one.limit, one.remaining) for one in first.hold.rates] == [
        ("requests", 1, 0),
        ("tokens", 50, 45),
    ]
    second = await admit(cluster, caller, 5, worker=0)
    assert f"1 of its 1 requests a minute for '{OTHER}'" in str(await refusal(second.move_to(OTHER, 1)))
    assert (await refusal(first.hold.grow(Amount(5)))).room == Amount(4)
    await first.finish(4)
    await second.finish(1)
    third = await admit(cluster, caller, 4)  # which takes the last of the 3 requests, and of the 9 a day
    await third.finish(0)
    assert "3 of its 3 requests a minute;" in str(await refusal(admit(cluster, caller)))
    cluster.books.advance(seconds=59)
    assert (await refusal(admit(cluster, caller, 1, OTHER))).rates[1].remaining == 50 - 20
    cluster.books.advance(seconds=1)
    assert (await refusal(admit(cluster, caller, 2, OTHER))).room == Amount(1)


async def test_a_day_begins_without_the_database_but_a_new_budget_does_not(cluster, monkeypatch):
    def fail(*_arguments):
        raise StoreError("it is down")

    await move_to(cluster, "2027-01-15T23:30Z")
    known, worker = await limited(cluster, daily_budget=1), cluster.workers[-1]
    await worker._limiter._totals.open_ahead()
    new = await limited(cluster, daily_budget=1)
    await move_to(cluster, "2027-01-16T00:00Z")
    with monkeypatch.context() as broken:
        broken.setattr(worker.database, "write", fail)
        await admit(cluster, known)
        assert [(await refusal(admit(cluster, one))).status for one in (known, new)] == [402, 503]


async def test_totals_are_kept_only_for_budgets_and_go_when_their_periods_have_ended(cluster):
    def stored():
        if not cluster.redis:
            return list(cluster.workers[0]._shards.links[0].store._spent)
        with redis.Redis.from_url(cluster.redis.url, decode_responses=True) as client:
            names = client.hkeys(*client.keys("*admission*"))
            return [name for name in names if name.startswith(("credit:", "budget:"))]

    assert await served(cluster, await cluster.caller(), 1) == 1
    assert await cluster.books.do(read_totals) == {}
    caller = await limited(cluster, daily_budget=9, total_budget=99, models={"m": {"monthly_budget": 9}})
    sizes = []
    for _ in range(5):
        assert await served(cluster, caller, 1) == 1
        await cluster.workers[0]._limiter._totals.forget_ended()
        sizes.append((len(await cluster.books.do(read_totals)), len(stored())))
        cluster.books.now += timedelta(days=30)
    assert sizes[2:] == [(3, 9)] * 3
