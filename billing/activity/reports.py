import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TypeVar

from msgspec.structs import asdict

from billing.activity.histogram import percentiles_of
from billing.activity.repository import quarters_between
from billing.activity.schemas import Activity, ActivityReport, ActivityRow, Counts, Quarter
from billing.metering.query import UsageQuery
from billing.metering.reports import bucket_start
from billing.metering.rollups import WIDTH, round_down
from billing.store.transaction import Transaction

K = TypeVar("K")

_USUAL_RANGE = timedelta(days=1)


async def activity_report(tx: Transaction, query: UsageQuery) -> ActivityReport:
    """Of all tenants together, by when each request ended."""
    end = query.end or round_down(max(tx.now, query.start or tx.now)) + WIDTH
    quarters = await quarters_between(tx, round_down(query.start or end - _USUAL_RANGE), end)
    return await asyncio.to_thread(_report, quarters, query)


def _report(quarters: Sequence[Quarter], query: UsageQuery) -> ActivityReport:
    by_model: dict[str, list[Counts]] = defaultdict(list)
    by_bucket: dict[datetime, list[Counts]] = defaultdict(list)
    for quarter in quarters:
        by_model[quarter.model].append(quarter.counts)
        by_bucket[bucket_start(quarter.start, query)].append(quarter.counts)
    return ActivityReport(
        _activity([quarter.counts for quarter in quarters]),
        {model: _activity(counts) for model, counts in by_model.items() if model},
        [
            ActivityRow(**asdict(_activity(by_bucket[start])), start=start.astimezone(query.timezone))
            for start in sorted(by_bucket, reverse=True)
        ],
    )


def _activity(counts: Sequence[Counts]) -> Activity:
    return Activity(
        percentiles_of(_summed(one.first_token for one in counts)),
        percentiles_of(_summed(one.per_token for one in counts)),
        _summed(one.failures for one in counts),
        _summed(one.refusals for one in counts),
    )


def _summed(parts: Iterable[Mapping[K, int]]) -> dict[K, int]:
    total: Counter[K] = Counter()
    for part in parts:
        total.update(part)
    return dict(total.most_common())
