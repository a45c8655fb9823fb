"""A summary of usage as a file: a row for each group, as the console's table has them."""

import asyncio
from datetime import datetime
from typing import Literal

from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.schemas import UNIT_COLUMNS, ColumnKind, Columns
from saltgate.billing.exports.service import FILE_TYPES
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.summary import GroupSums, UsageGroup, UsageSummary, usage_summary
from saltgate.billing.prices.meters import unit_meters

SummaryFormat = Literal["csv", "jsonl", "parquet"]

_GROUPS: dict[str, Columns] = {
    "tenant_id": {"tenant_id": "code", "tenant_name": "text"},
    "key_id": {"key_id": "code", "key_name": "text"},
    "model": {"model": "text"},
    "end_user": {"end_user": "text"},
    "tag": {"tag": "text"},
    "class": {"class": "code", "ttl": "code"},
}
_PERIOD: Columns = {
    "from": "time",
    "to": "time",
    "requests": "count",
    "uncached_tokens": "count",
    "cache_read_tokens": "count",
    "cache_write_tokens": "count",
    "output_tokens": "count",
    "cost": "amount",
    **UNIT_COLUMNS,
}


async def summary_file(
    database: Database, query: UsageQuery, file_format: SummaryFormat, *, compare: bool
) -> bytes:
    async with database.snapshot() as tx:
        summary = await usage_summary(tx, query, compare=compare)
        names = await NamesById.read(tx, query.tenant_id)

    def encode() -> bytes:
        columns = _columns(query, compare=compare)
        cells = (_cells(group, summary, names) for group in summary.data)
        rows = [[row[name] for name in columns] for row in cells]
        writer = FILE_TYPES[file_format].writer(columns)
        return (writer.write(rows) if rows else b"") + writer.finish()

    return await asyncio.to_thread(encode)


def _columns(query: UsageQuery, *, compare: bool) -> Columns:
    columns: dict[str, ColumnKind] = {}
    for dimension in (*query.group_by, *["class"] * query.by_class):
        columns |= _GROUPS[dimension]
    columns["currency"] = "code"
    period = {name: kind for name, kind in _PERIOD.items() if name != "requests" or not query.by_class}
    previous = {f"previous_{name}": kind for name, kind in period.items() if compare}
    return columns | period | previous


def _cells(group: UsageGroup, summary: UsageSummary, names: NamesById) -> dict[str, object]:
    cells = {
        "tenant_id": group.tenant_id,
        "tenant_name": names.tenants.get(group.tenant_id or ""),
        "key_id": group.key_id,
        "key_name": names.keys.get(group.key_id or ""),
        "model": group.model,
        "end_user": group.end_user or None,
        "tag": group.tag or None,
        "class": group.meter,
        "ttl": group.ttl,
        "currency": group.currency,
        **_period(summary.start, summary.end, group.current),
    }
    if summary.previous and group.previous:
        before = _period(summary.previous.start, summary.previous.end, group.previous)
        cells |= {f"previous_{name}": value for name, value in before.items()}
    return cells


def _period(start: datetime | None, end: datetime | None, sums: GroupSums) -> dict[str, object]:
    tokens = sums.tokens
    counts = tokens.uncached, tokens.cache_read, sum(tokens.cache_write.values()), tokens.output
    units = (sums.usage[meter, ""] for meter in unit_meters())
    return dict(zip(_PERIOD, (start, end, sums.requests, *counts, sums.cost, *units), strict=True))
