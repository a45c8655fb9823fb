from datetime import timedelta

from msgspec.structs import replace

from saltgate.billing.cache_advice import misses
from saltgate.billing.caching.schemas import CacheMiss, CacheReport
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering.filters import RecordFilter
from saltgate.billing.metering.pruning import prune_records
from saltgate.billing.metering.repository import list_records

DAY = timedelta(days=1)


def missing(record, reason):
    return replace(record, cache=CacheReport(miss=reason and CacheMiss(reason, "Why.")))


def counts(report):
    return [(one.reason, one.requests) for one in report.data]


async def test_each_count_equals_its_list_of_requests(books, use):
    tenant_id, other = use.caller.tenant.id, await books.caller()
    reasons = "expired", "differs", "differs", None
    await books.post(
        *(missing(use(), reason) for reason in reasons),
        use(),
        missing(use(books.now - 8 * DAY), "expired"),
        missing(books.record(use.caller, await books.price(model="n")), "differs"),
        missing(books.record(other, use.price), "declined"),
    )
    report = await books.do(misses.miss_report, tenant_id)
    assert (report.requests, report.misses, counts(report)) == (6, 4, [("differs", 3), ("expired", 1)])
    assert (report.counted_from, report.is_truncated, report.pruned_before) == (report.start, False, None)
    for reason, count in counts(report):
        span, wanted = (report.counted_from, report.end), RecordFilter(miss=reason)
        assert len((await books.do(list_records, PageRequest(), tenant_id, span, wanted)).data) == count
    assert counts(await books.do(misses.miss_report, tenant_id, model="n")) == [("differs", 1)]


async def test_a_long_range_is_counted_in_parts_that_add_up(books, use, monkeypatch):
    monkeypatch.setattr(misses, "MOST_REQUESTS", 3)
    ages = [*range(1, 9), *[4] * 4]  # more in one second than are read at once
    moments = [books.now - timedelta(seconds=age, microseconds=5) for age in ages]
    await books.post(*(missing(use(at), "expired") for at in moments))
    parts = [await books.do(misses.miss_report, use.caller.tenant.id, books.now - DAY)]
    while parts[-1].is_truncated:
        parts.append(
            await books.do(misses.miss_report, use.caller.tenant.id, books.now - DAY, parts[-1].counted_from)
        )
    assert [one.misses for one in parts] == [3, 5, 3, 1]


async def test_it_says_when_the_range_has_lost_records(books, use, tmp_path):
    await books.post(missing(use(books.now - 5 * DAY), "expired"), missing(use(), "differs"))
    horizon = (await prune_records(books.database, 2 * DAY, tmp_path)).before
    report = await books.do(misses.miss_report, use.caller.tenant.id)
    assert (report.pruned_before, report.counted_from, counts(report)) == (horizon, horizon, [("differs", 1)])
    assert (
        await books.do(misses.miss_report, use.caller.tenant.id, books.now - 3 * DAY)
    ).pruned_before is None
