"""A request is paid under the terms that admitted it. The workers' clock moves only when told to."""

import asyncio
from datetime import datetime, timedelta

import pytest

from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.workers.jobs import expire_due_promotions
from saltgate.engine import SamplingParams
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.request import InferenceRequest, Origin
from tests.support.books import amounts
from tests.support.cluster import eventually

at = datetime.fromisoformat


async def begin(worker, caller, max_tokens):
    request = InferenceRequest(
        route="/", model="m", prompts=[[1, 2]], sampling=SamplingParams(max_tokens=max_tokens)
    )
    reply = await worker.inference.start(Origin(worker.catalog.latest(caller), None, {}), request)
    return await worker.backends["m"].job_of(reply), asyncio.create_task(reply.collect())


async def finish(running, tokens):
    generation, reading = running
    generation.end(tokens, "stop")
    await reading


async def serve(cluster, caller, tokens):
    await finish(await begin(cluster.workers[-1], caller, tokens), tokens)


async def refusal(cluster, caller, max_tokens=1):
    with pytest.raises(ApiError) as refused:
        await begin(cluster.workers[-1], caller, max_tokens)
    return refused.value


async def move_to(cluster, moment):
    cluster.books.now = moment
    await cluster.refresh()


async def promote(cluster, caller, amount):
    end = cluster.books.now + timedelta(hours=1)
    await cluster.books.send(add_promotion, caller.tenant.id, amount=amount, reference="r", expires_at=end)
    await cluster.refresh()
    return end


@pytest.mark.parametrize("owner", ["limits", "key_limits"])
async def test_a_budget_lasts_until_the_month_ends_in_the_billing_time_zone(cluster, owner):
    await cluster.books.send(update_settings, timezone="America/Los_Angeles")
    limits = (TenantLimits if owner == "limits" else Limits)(monthly_budget=Amount(10))
    caller = await cluster.caller(**{owner: limits})
    await serve(cluster, caller, 9)
    await move_to(cluster, at("2027-01-31T17:00-08:00"))
    await serve(cluster, caller, 1)
    await cluster.restart()
    refused = await refusal(cluster, caller)
    assert (refused.status, refused.headers["retry-after"]) == (402, str(7 * 3600))
    await move_to(cluster, at("2027-02-01T00:00-08:00"))
    await serve(cluster, caller, 10)
    assert (await refusal(cluster, caller)).status == 402


@pytest.mark.parametrize("cash", [1, 5])
async def test_a_promotion_pays_for_a_request_that_outlasts_it(cluster, cash):
    books, caller = cluster.books, await cluster.caller(credit=cash)
    end = await promote(cluster, caller, "10")
    running = await begin(cluster.workers[-1], caller, 4)
    books.now = end
    await expire_due_promotions(books.database)
    await cluster.refresh()
    await finish(running, 4)
    assert await books.balance(caller) == str(cash)
    assert amounts(await books.invoice(caller)) == [("usage", "4"), ("promotion", "-4")]
    assert (await refusal(cluster, caller, cash + 1)).room == Amount(cash)


async def test_no_request_is_admitted_on_a_promotion_from_the_moment_that_it_expires(cluster):
    caller = await cluster.caller(credit=2)
    cluster.books.now = await promote(cluster, caller, "10")
    assert (await refusal(cluster, caller, 3)).room == Amount(2)
    await serve(cluster, caller, 2)
    assert await cluster.books.balance(caller) == "0"


async def test_a_reply_without_max_tokens_grows_into_the_promotion_that_admitted_it(cluster):
    caller = await cluster.books.caller(billing="prepaid")
    end = await promote(cluster, caller, "400")
    generation, _ = running = await begin(cluster.workers[0], caller, None)
    cluster.books.now = end
    await expire_due_promotions(cluster.books.database)
    await cluster.refresh()
    generation.reach(200)
    await eventually(lambda: generation.job.control.allowance.tokens == 400)
    await finish(running, 400)
    assert await cluster.books.balance(caller) == "0"


@pytest.mark.parametrize(("included", "balance"), [("0", "-9"), ("10", "0")])
async def test_a_month_closes_as_if_its_running_requests_had_ended_first(cluster, included, balance):
    books = cluster.books
    await move_to(cluster, at("2027-02-01T00:00Z"))
    await books.name_seller()
    plan = await books.send(create_plan, name="Team", monthly_fee="10", included_credit=included)
    caller = await cluster.caller(credit=10, plan_id=plan.id)
    running = await begin(cluster.workers[0], caller, 9)
    await move_to(cluster, at("2027-03-01T00:15Z"))
    is_running = cluster.workers[-1]._limiter.is_running
    assert await close_months(books.database, is_running) == []
    await finish(running, 9)
    await close_months(books.database, is_running)
    [statement] = await books.all(invoices, Invoice)
    assert amounts(statement)[:2] == [("usage", "9"), ("fee", "10")]
    assert str(statement.statement.closing_balance) == await books.balance(caller) == balance


async def test_output_is_held_against_a_rate_and_what_overshoots_is_paid_back(cluster):
    caller = await cluster.caller(limits=TenantLimits(tokens_per_minute=1000))
    workers = cluster.workers * 50
    starts = await asyncio.gather(
        *(begin(one, caller, 20_000) for one in workers[:50]), return_exceptions=True
    )
    [running] = [one for one in starts if not isinstance(one, ApiError)]
    assert [one.status for one in starts if one is not running] == [429] * 49
    await finish(running, 20_000)
    cluster.books.advance(seconds=60)
    refused = await refusal(cluster, caller)
    assert (refused.status, refused.headers["retry-after"]) == (429, str(19 * 60))
    cluster.books.advance(minutes=19)
    await serve(cluster, caller, 1)


async def test_a_large_max_tokens_under_a_small_rate_is_served_and_counts_only_what_it_used(cluster):
    caller = await cluster.caller(limits=TenantLimits(tokens_per_minute=1000))
    for worker in (cluster.workers * 10)[:10]:
        await finish(await begin(worker, caller, 32_000), 100)
    assert (await refusal(cluster, caller)).status == 429


async def test_replies_without_max_tokens_hold_a_step_each_beyond_what_they_have_used(cluster):
    caller, worker = await cluster.caller(limits=TenantLimits(tokens_per_minute=1000)), cluster.workers[-1]
    generation, _ = first = await begin(worker, caller, None)
    generation.reach(250)
    await eventually(lambda: generation.job.control.allowance.tokens == 512)
    others = [await begin(worker, caller, None) for _ in range(2)]
    assert "has used 1024 of its 1000" in str(await refusal(cluster, caller, None))
    for running in (first, *others):
        await finish(running, 250)
