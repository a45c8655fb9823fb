from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from saltgate.billing.core.errors import InvalidInputError, NotFoundError
from saltgate.billing.core.months import Calendar, EarlierZone
from saltgate.billing.exports.summary import summary_file
from saltgate.billing.metering.comparison import previous_period
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.summary import usage_summary
from tests.support.books import rows_of

PARIS = ZoneInfo("Europe/Paris")
JANUARY = {"start": datetime(2027, 1, 1, tzinfo=UTC), "end": datetime(2027, 2, 1, tzinfo=UTC)}


def in_paris(times):
    return tuple(datetime.fromisoformat(one).replace(tzinfo=PARIS).astimezone(UTC) for one in times.split())


@pytest.mark.parametrize(
    ("start_end_now", "expected"),
    [
        ("2027-03-01 2027-04-01 2027-05-01", "2027-02-01 2027-03-01"),
        ("2027-03-01 2027-04-01 2027-03-10T12:05", "2027-02-01 2027-02-10T12:15"),
        ("2027-03-01 2027-04-01 2027-03-30T12:00", "2027-02-01 2027-03-01"),  # February has no 30th
        ("2027-04-01 2027-05-01 2027-04-29T12:00", "2027-03-01 2027-03-29T12:00"),  # clocks went forward
        ("2027-04-01 2027-07-01 2027-07-01", "2027-01-01 2027-04-01"),
        ("2027-03-30 2027-04-06 2027-04-05T09:00", "2027-03-23 2027-03-29T09:00"),
        ("2027-03-28T12:00 2027-03-29T12:00 2027-04-01", "2027-03-27T11:00 2027-03-28T12:00"),  # 24 hours
        ("2027-06-01 2027-06-03 2027-01-01", "2027-05-30 2027-05-30"),
    ],
)
def test_the_previous_period_is_like_for_like(start_end_now, expected):
    assert previous_period(*in_paris(start_end_now), PARIS, Calendar()) == in_paris(expected)


def test_the_month_after_a_change_of_zone_is_compared_with_billings_month_before():
    calendar = Calendar("Europe/Paris", (EarlierZone("UTC", "2027-01"),))
    month = calendar.month_of(datetime(2027, 2, 10, tzinfo=UTC))
    assert previous_period(month.start, month.end, month.end, PARIS, calendar) == tuple(JANUARY.values())


async def test_a_running_month_is_compared_with_as_much_of_the_last_and_exported_as_it_is(books, use):
    gone, december = await books.price(model="=gone"), books.now - timedelta(days=31)
    await books.post(
        use(output=300),
        use(december - timedelta(minutes=1), output=200),
        use(december, output=5000),  # later in its month than now is in this one
        books.record(use.caller, gone, december - timedelta(days=3), output=7),
    )
    query = UsageQuery(**JANUARY, group_by=["model"])
    summary = await books.do(usage_summary, query, compare=True)
    assert (summary.previous.end, summary.previous.totals.tokens.output) == (december, 207)
    outputs = [(one.model, one.current.tokens.output, one.previous.tokens.output) for one in summary.data]
    assert outputs == [("m", 300, 200), ("=gone", 0, 7)]
    costs = [(one.current.cost.decimal, one.previous.cost.decimal) for one in summary.data]
    for file_format, name in (("csv", "'=gone"), ("jsonl", "=gone"), ("parquet", "=gone")):
        rows = rows_of(await summary_file(books.database, query, file_format, compare=True), file_format)
        assert [(row["model"], int(row["previous_output_tokens"])) for row in rows] == [("m", 200), (name, 7)]
        assert [(Decimal(row["cost"]), Decimal(row["previous_cost"])) for row in rows] == costs
    assert [one.previous for one in (await books.do(usage_summary, query)).data] == [None]
    with pytest.raises(InvalidInputError, match="'from' is required to compare"):
        await books.do(usage_summary, UsageQuery(), compare=True)


async def test_usage_is_filtered_by_model_and_key(books, use):
    other, price = await books.caller(), await books.price(model="n")
    await books.post(
        use(output=1), books.record(use.caller, price, output=10), books.record(other, price, output=100)
    )
    key_id = use.caller.key.id
    for filters, output in (
        ({"model": "n"}, 110),
        ({"key_id": key_id}, 11),
        ({"key_id": key_id, "model": "n"}, 10),
    ):
        for more in ({}, JANUARY | {"group_by": ["model"]}):
            assert (await books.report(**filters, **more)).totals.tokens.output == output
    with pytest.raises(NotFoundError):
        await books.report(tenant_id=other.tenant.id, key_id=key_id)
