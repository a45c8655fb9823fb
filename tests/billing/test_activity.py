import random

import numpy
import pytest
from msgspec.structs import astuple, replace

from saltgate.billing.activity.recorder import ActivityRecorder
from saltgate.billing.activity.reports import activity_report
from saltgate.billing.activity.repository import list_refusals
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.schemas import Timings
from saltgate.billing.workers.jobs import delete_expired_rows


async def test_percentiles_over_workers_and_hours_are_within_two_percent(books, use):
    chance, tallies, times = random.Random(0), [ActivityRecorder(books.database, name) for name in "ab"], []
    for index in range(3000):
        times.append(chance.lognormvariate(5, 1.5))
        chance.choice(tallies).note_record(replace(use(), timings=Timings(0, 0, times[-1], None)))
        books.advance(seconds=3)
        if index % 400 == 0:
            await chance.choice(tallies).save()
    tallies[0].note_record(replace(use(), status="cancelled", timings=Timings(0, 0, 1e9, 1e9)))
    tallies[0].note_record(use().waived())
    for tally in tallies * 2:
        await tally.save()
    report = await books.do(activity_report, UsageQuery(bucket="hour"))
    exact = numpy.percentile(times, [50, 95, 99], method="inverted_cdf")
    assert astuple(report.totals.first_token_ms) == pytest.approx(exact, rel=0.02)
    assert (report.totals.per_token_ms, report.totals.failures, len(report.data)) == (
        None,
        {"database_unavailable": 1},
        3,
    )


async def test_a_flood_is_one_row_a_minute_that_outlasts_an_outage_and_quotes_no_prompt(
    books, use, monkeypatch
):
    tally = ActivityRecorder(books.database, "a")
    for _ in range(2):
        for _ in range(500):
            tally.note_refusal(use.caller, "/r", 429, "rate_limit_exceeded", None, "Slow\0 down \ud800")
        books.advance(minutes=1)
    tally.note_refusal(None, "/r", 400, "invalid_value", "messages", "The prompt's secret")

    async def fail(*_):
        raise StoreError("down")

    with monkeypatch.context() as patch:
        patch.setattr("saltgate.billing.activity.recorder.save_activity", fail)
        with pytest.raises(StoreError):
            await tally.save()
    await tally.save()
    rows = (await books.do(list_refusals, PageRequest())).data
    assert [(row.count, row.param, row.message) for row in rows] == [
        (1, "messages", None),
        *[(500, None, "Slow down ?")] * 2,
    ]
    books.advance(days=31)
    await delete_expired_rows(books.database)
    assert (await books.do(list_refusals, PageRequest())).data == []
