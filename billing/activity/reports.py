import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TypeVar

from msgspec.structs import asdict

from saltgate.billing.activity.histogram import percentiles_of
from saltgate.billing.activity.repository import rollups_between
from saltgate.billing.activity.schemas import (
    Activity,
    ActivityCounts,
    ActivityReport,
    ActivityRollup,
    ActivityRow,
)
from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import bucket_start

K = TypeVar("K")

_USUAL_RANGE = timedelta(days=1)


async def activity_report(tx: Transaction, query: UsageQuery) -> ActivityReport:
    """Sum up the latencies and errors of all tenants together, by when each request ended."""
    end = query.end or round_down(max(tx.now, query.start or tx.now)) + QUARTER_HOUR
    rollups = await rollups_between(tx, round_down(query.start or end - _USUAL_RANGE), end)
    return await asyncio.to_thread(_report, rollups, query)


def _report(rollups: Sequence[ActivityRollup], query: UsageQuery) -> ActivityReport:
    by_model: dict[str, list[ActivityCounts]] = defaultdict(list)
    by_bucket: dict[datetime, list[ActivityCounts]] = defaultdict(list)
    for rollup in rollups:
        by_model[rollup.model].append(rollup.counts)
        by_bucket[bucket_start(rollup.start, query)].append(rollup.counts)
    return ActivityReport(
        _activity([rollup.counts for rollup in rollups]),
        {model: _activity(counts) for model, counts in by_model.items() if model},
        [
            ActivityRow(**asdict(_activity(by_bucket[start])), start=start.astimezone(query.timezone))
            for start in sorted(by_bucket, reverse=True)
        ],
    )


def _activity(counts: Sequence[ActivityCounts]) -> Activity:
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
