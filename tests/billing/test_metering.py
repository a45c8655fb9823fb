import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.ledger.service import list_entries
from saltgate.billing.metering.repository import get_record, list_records
from saltgate.billing.prices.tokens import Tokens

FEBRUARY = datetime(2027, 2, 1, tzinfo=UTC)


async def test_a_record_its_rollups_and_the_ledger_agree(books, use):
    record = use(uncached=8, cache_read=16, cache_write={"1h": 400, "5m": 592}, output=10)
    await books.post(record)
    assert await books.do(get_record, record.id) == record
    totals = (await books.report()).totals
    assert (totals.requests, totals.tokens, totals.cost) == (1, record.tokens, Amount("0.0015996"))
    [entry] = (await books.do(list_entries, use.caller.tenant.id, PageRequest())).data
    assert (entry.debit, entry.credit, entry.amount) == ("tenant", "revenue", record.cost)
    assert await books.balance(use.caller) == "-0.0015996"


async def test_a_hundred_thousand_records_of_one_read_token_cost_exactly_a_cent(books, use):
    for _ in range(20):
        await books.post(*(use(cache_read=1) for _ in range(5000)))
    totals = (await books.report()).totals
    assert (totals.requests, str(totals.cost), await books.balance(use.caller)) == (100_000, "0.01", "-0.01")


async def test_usage_keeps_the_price_it_was_admitted_at(books, use):
    await books.post(use(uncached=10**6))
    await books.post(books.record(use.caller, await books.price({"input": "2"}), uncached=10**6))
    assert str((await books.report()).totals.cost) == "3"


async def test_each_side_of_a_months_end_is_in_one_period(books, use):
    await books.post(use(FEBRUARY - timedelta(microseconds=1), output=1), use(FEBRUARY, output=2))
    assert (await books.report(end=FEBRUARY)).totals.tokens == Tokens(output=1)
    assert (await books.report(start=FEBRUARY)).totals.tokens == Tokens(output=2)
    months = (await books.report(bucket="month")).data
    assert [(row.start.month, row.tokens.output) for row in months] == [(2, 2), (1, 1)]


async def test_days_are_exact_in_a_zone_that_is_three_quarters_of_an_hour_off(books, use):
    kathmandu = ZoneInfo("Asia/Kathmandu")
    midnight = datetime(2027, 3, 2, tzinfo=kathmandu)
    await books.post(use(midnight - timedelta(microseconds=1), output=1), use(midnight, output=2))
    days = (await books.report(timezone=kathmandu)).data
    assert [(row.start, row.tokens.output) for row in days] == [
        (midnight, 2),
        (midnight - timedelta(days=1), 1),
    ]


async def test_the_hour_that_clocks_repeat_is_two_hours_of_one_day(books, use):
    first, paris = datetime(2027, 10, 31, 0, 30, tzinfo=UTC), ZoneInfo("Europe/Paris")
    await books.post(use(first), use(first + timedelta(hours=1)))
    hours = (await books.report(bucket="hour", timezone=paris)).data
    assert [row.start.isoformat() for row in hours] == [
        "2027-10-31T02:00:00+01:00",
        "2027-10-31T02:00:00+02:00",
    ]
    assert [row.requests for row in (await books.report(timezone=paris)).data] == [2]


async def test_a_range_is_widened_to_quarters_of_an_hour_and_says_so(books, use):
    await books.post(use(output=1))
    report = await books.report(start=books.now + timedelta(minutes=1), end=books.now + timedelta(minutes=2))
    assert (report.start, report.end, report.totals.requests) == (
        books.now,
        books.now + timedelta(minutes=15),
        1,
    )


async def test_currencies_are_never_added_together(books, use):
    european = await books.caller("EUR")
    await books.post(
        use(output=10**6), books.record(european, await books.price(currency="EUR"), uncached=10**6)
    )
    report = await books.report(group_by=["tenant_id"])
    assert (report.totals.cost, report.totals.cost_by_currency) == (
        None,
        {"USD": Amount(5), "EUR": Amount(1)},
    )
    assert {row.tenant_id: row.currency for row in report.data} == {
        use.caller.tenant.id: "USD",
        european.tenant.id: "EUR",
    }
    assert (await books.report(tenant_id=european.tenant.id)).totals.cost == Amount(1)


async def test_pages_run_newest_first_without_gaps_even_at_one_instant(books, use):
    records = [use() for _ in range(4)]
    await books.post(*records)
    first = await books.do(list_records, PageRequest(2))
    second = await books.do(list_records, PageRequest(2, first.next_cursor))
    assert (first.data + second.data, second.next_cursor) == (records[::-1], None)


async def test_concurrent_writers_lose_nothing(books, use):
    await asyncio.gather(*(books.post(use(uncached=10**6)) for _ in range(12)))
    assert (await books.balance(use.caller), (await books.report()).totals.requests) == ("-12", 12)


@pytest.mark.parametrize("bucket", ["day", "month"])
async def test_a_report_is_the_same_by_class_and_with_a_range(books, use, bucket):
    moments = [datetime(2027, 3, 27, 22, tzinfo=UTC) + timedelta(hours=7 * step) for step in range(20)]
    await books.post(*(use(at, uncached=3, cache_write={"5m": 5, "1h": 7}, output=1) for at in moments))
    query = {"bucket": bucket, "group_by": ["model"], "timezone": ZoneInfo("Europe/Paris")}
    whole, ranged = (
        await books.report(**query),
        await books.report(**query, start=moments[0], end=moments[-1] + timedelta(1)),
    )
    by_class = await books.report(**query, by_class=True)
    assert (ranged.data, by_class.totals) == (whole.data, whole.totals)
    assert {(row.meter, row.ttl) for row in by_class.data} == {
        ("uncached", None),
        ("cache_write", "5m"),
        ("cache_write", "1h"),
        ("output", None),
    }
    assert Amount.sum(row.cost for row in by_class.data) == whole.totals.cost
