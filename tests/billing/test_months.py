"""One definition of a month, also when the billing time zone changes."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import Calendar, depends_on_the_zone
from saltgate.billing.invoices.closing import LONGEST_WAIT, close_months
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.metering.spending import spent_in
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.workers.spending_alerts import SpendingMonitor
from tests.support.books import amounts
from tests.support.sweeps import databases_in_turn

MILLION = 10**6
LOS_ANGELES, TOKYO = "America/Los_Angeles", "Asia/Tokyo"
ZONES = "UTC", LOS_ANGELES, "Asia/Kathmandu", "Pacific/Kiritimati", "Etc/GMT+12"

at = datetime.fromisoformat


def test_no_change_of_zone_moves_a_month_that_has_begun_or_leaves_a_gap():
    chance, calendar, now, seen = random.Random(0), Calendar(), datetime(2027, 1, 1, tzinfo=UTC), {}
    for _ in range(2000):
        now += timedelta(hours=chance.choice([1, 5, 200]))
        month = calendar.month_of(now)
        assert month.start <= now < month.end
        assert calendar.month_before(month).end == month.start
        assert seen.setdefault(month.name, month) == month
        assert depends_on_the_zone(now) or month.name == f"{now:%Y-%m}"
        if chance.random() < 0.2:
            calendar = calendar.moved_to(chance.choice(ZONES), now)
    assert [calendar.month_of(month.start) for month in seen.values()] == list(seen.values())


async def test_spending_alerts_and_the_invoice_count_in_the_same_month(books):
    await books.send(update_settings, timezone=LOS_ANGELES)
    caller, price = await books.caller(limits=TenantLimits(monthly_budget=Amount(10))), await books.price()
    await books.post(books.record(caller, price, uncached=4 * MILLION))
    books.now = at("2027-01-31T17:00-08:00")
    await books.post(books.record(caller, price, uncached=2 * MILLION))
    await SpendingMonitor(books.database).check([caller])
    assert [(one.data["month"], one.data["spent"]) for one in await books.all(alerts, Alert)] == [
        ("2027-01", "6")
    ]
    for owner in caller.tenant, caller.key:
        assert [str(await books.do(spent_in, month, owner.id)) for month in ("2027-01", "2027-02")] == [
            "6",
            "0",
        ]
    assert [str(one.total) for one in await books.close("2027-02-01T00:15-08:00")] == ["6"]
    await books.assert_reconciled()


@databases_in_turn
@pytest.mark.parametrize(
    ("zone", "end"), [(LOS_ANGELES, "2027-04-01T00:00-07:00"), (TOKYO, "2027-04-01T00:00+09:00")]
)
@pytest.mark.parametrize("changed_at", ["2027-02-01T00:20Z", "2027-02-10T00:00Z", "2027-02-28T23:00Z"])
async def test_a_new_zone_makes_no_invoice_and_starts_with_the_next_month(books, zone, end, changed_at):
    plan, price = await books.send(create_plan, name="Team", monthly_fee="31"), await books.price()
    caller = await books.caller(plan_id=plan.id)
    [january] = await books.close("2027-02-01T00:15Z")
    await books.post(books.record(caller, price, uncached=MILLION))
    books.now = at(changed_at)
    for name in ("Pacific/Honolulu", "UTC", zone):
        await books.send(update_settings, timezone=name)
        assert await close_months(books.database) == []
    assert invoice_content(await books.do(get_invoice, january.id)) == invoice_content(january)

    february, march = await books.close("2027-04-02T00:00Z")
    assert [(one.period_start, one.period_end, one.timezone) for one in (february, march)] == [
        (january.period_end, at("2027-03-01T00:00Z"), "UTC"),
        (at("2027-03-01T00:00Z"), at(end), zone),
    ]
    assert [amounts(one) for one in (february, march)] == [[("usage", "1"), ("fee", "31")], [("fee", "31")]]
    await books.assert_reconciled()


@pytest.mark.parametrize(
    ("used_at", "zone"), [("2027-01-02T00:00Z", LOS_ANGELES), ("2027-01-01T01:00Z", "UTC")]
)
async def test_a_new_installation_takes_its_zone_at_once_unless_usage_would_change_months(
    books, use, used_at, zone
):
    await books.post(use(at(used_at), uncached=MILLION))
    await books.send(update_settings, timezone=LOS_ANGELES)
    assert (await books.do(get_calendar)).month_of(books.now).timezone == zone
    await books.assert_reconciled()


async def test_a_tenants_running_requests_put_off_its_own_invoice_only_and_not_for_ever(books):
    async def is_running(tenant_id, month):
        return (tenant_id, month) == (busy.tenant.id, "2027-01")

    busy, idle, price = await books.caller(), await books.caller(), await books.price()
    await books.post(*(books.record(one, price, output=MILLION) for one in (busy, idle)))
    for wait, caller in ((LONGEST_WAIT - timedelta(seconds=1), idle), (LONGEST_WAIT, busy)):
        books.now = at("2027-02-01T00:00Z") + wait
        [made] = await close_months(books.database, is_running)
        assert (await books.do(get_invoice, made)).tenant_id == caller.tenant.id
