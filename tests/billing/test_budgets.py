"""Days, and the totals of daily and total budgets and of those on one model."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from saltgate.billing.accounts.limits import Limits, ModelLimits, TenantLimits, checked_limits
from saltgate.billing.accounts.limits_text import format_model_limits, parse_model_limits
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.months import Calendar
from saltgate.billing.metering.budget_totals import open_totals, read_totals
from saltgate.billing.metering.budgets import budgets_on, totals_to_open
from saltgate.billing.operations.reconcile import reconcile
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.workers.spending_alerts import SpendingMonitor

MILLION = 10**6
TEN = Amount(10)
# Santiago and Havana change their clocks at midnight.
ZONES = "UTC", "America/Santiago", "America/Havana", "Asia/Kathmandu", "Pacific/Kiritimati", "Etc/GMT+12"


def totals_of(books, caller):
    return totals_to_open(budgets_on("m", caller, Calendar().day_of(books.now)))


def test_days_fill_their_months_through_changes_of_clocks_and_of_zones():
    chance, calendar, lengths = random.Random(0), Calendar(), set()
    day = calendar.day_of(datetime(2027, 1, 1, tzinfo=UTC))
    for _ in range(5000):
        if chance.random() < 0.03:
            calendar = calendar.moved_to(chance.choice(ZONES), day.start)
        assert day.month.start <= day.start < day.end <= day.month.end
        assert round_down(day.start) == day.start
        for moment in (
            day.start,
            day.start + (day.end - day.start) * chance.random(),
            day.end - timedelta.resolution,
        ):
            assert calendar.day_of(moment) == day
        lengths.add((day.end - day.start) / timedelta(hours=1))
        day, before = calendar.day_of(day.end), day
        assert (day.start, day.name > before.name) == (before.end, True)
    assert lengths > {23, 24, 25}


async def test_usage_that_waits_while_a_total_is_opened_is_added_to_it(books):
    caller, price = await books.caller(limits=TenantLimits(daily_budget=TEN)), await books.price()
    await books.post(books.record(caller, price, uncached=MILLION))
    [total] = totals = totals_of(books, caller)
    async with books.database.write() as tx:
        assert await open_totals(tx, totals) == {total: Amount(1)}
        posting = asyncio.create_task(books.post(books.record(caller, price, uncached=2 * MILLION)))
        await asyncio.sleep(0.3)
    assert (await posting)[total] == Amount(3)
    assert await books.do(open_totals, totals) == await books.do(read_totals) == {total: Amount(3)}


async def test_reconciling_names_each_total_that_is_wrong(books):
    limits = Limits(total_budget=TEN, models={"m": ModelLimits(daily_budget=TEN)})
    caller, price = await books.caller(key_limits=limits), await books.price()
    await books.do(open_totals, totals_of(books, caller))
    await books.post(books.record(caller, price, uncached=MILLION))
    await books.assert_reconciled()
    await books.do(lambda tx: tx.connection.execute(text("UPDATE budget_spending SET spent = '4'")))
    assert sorted((await reconcile(books.database)).differences) == [
        f"{caller.key.id}: spending {scope} is 4, but its records cost 1"
        for scope in ("in all", "on m from 2027-01-15T00:00:00+00:00 to 2027-01-16T00:00:00+00:00")
    ]


async def test_each_budget_raises_its_alert_once_in_its_period(books):
    on_models = {name: ModelLimits(monthly_budget=TEN) for name in ("m", "unused")}
    caller = await books.caller(
        limits=TenantLimits(daily_budget=Amount(6)), key_limits=Limits(total_budget=TEN, models=on_models)
    )
    price = await books.price()
    for _ in range(2):
        await books.post(books.record(caller, price, uncached=3 * MILLION))
        for _ in range(2):
            await SpendingMonitor(books.database).check([caller])
        books.advance(days=1)
    raised = [one.data for one in await books.all(alerts, Alert)]
    assert sorted(
        (one["period"], one["day"], one["model"], one["key_id"], one["spent"]) for one in raised
    ) == [
        ("daily", "2027-01-15", None, None, "3"),
        ("daily", "2027-01-16", None, None, "3"),
        ("monthly", "2027-01-16", "m", caller.key.id, "6"),
        ("total", "2027-01-16", None, caller.key.id, "6"),
    ]


def test_models_are_named_once_and_only_if_they_have_a_limit():
    some = ModelLimits(daily_budget=Amount(0))
    assert checked_limits(Limits(models={" a ": some, "b": ModelLimits()})).models == {"a": some}
    for models in {"a": some, "a ": some}, {" ": some}, {"a\nb": some}:
        with pytest.raises(InvalidInputError, match=r"limits\.models"):
            checked_limits(Limits(models=models))


def test_limits_as_text():
    models = parse_model_limits(
        "org/a.1:8b : daily-budget = 0.50,tokens_per_minute=9\r\n\r\nb:concurrent_requests=1"
    )
    assert (
        format_model_limits(models)
        == "org/a.1:8b: tokens_per_minute=9, daily_budget=0.5\nb: concurrent_requests=1"
    )
    assert parse_model_limits(format_model_limits(models)) == models


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("daily_budget=1", "a model and its limits"),
        ("a:", "LIMIT=VALUE for 'a'"),
        ("a: daily_budget=1,5", "not '5'"),
        ("a: total_budget=1", "not 'total_budget'"),
        ("a: daily_budget=1, daily_budget=2", "at most once"),
        ("a: daily_budget=1\na: monthly_budget=2", "'a' only once"),
        ("a: daily_budget=-1", "not negative, as the daily_budget of 'a'"),
        ("a: tokens_per_minute=0", "a whole number from 1"),
    ],
)
def test_a_mistake_in_the_text_is_named(typed, problem):
    with pytest.raises(ValueError, match=problem):
        parse_model_limits(typed)
