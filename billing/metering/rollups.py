"""Usage summed by quarter of an hour, which makes a day exact in every time zone."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.prices.usage import Usage

REQUEST_METER = "request"  # counts requests, and has no rate


class Rollup(Struct, frozen=True):
    """A row of the rollups. All fields but `quantity` are its key. `member` is empty if none is known."""

    tenant_id: str
    start: datetime
    billing_epoch: int
    key_id: str
    model: str
    tier: str
    price_id: str
    meter: str
    ttl: str
    member: str
    quantity: int


def roll_up(
    records_and_epochs: Iterable[tuple[UsageRecord, int]], width: timedelta = QUARTER_HOUR
) -> list[Rollup]:
    """Sum records, each with its billing epoch, by everything that a rollup is keyed by."""
    lines: dict[tuple[tuple[str, datetime, int, str, str, str, str], str], Usage] = defaultdict(Usage)
    for record, epoch in records_and_epochs:
        start = round_down(record.created_at, width)
        key = record.tenant_id, start, epoch, record.key_id, record.model, record.tier, record.price_id
        line = lines[key, record.member or ""]
        line[REQUEST_METER, ""] += 1
        for meter, quantity in record.usage.items():
            if quantity:
                line[meter] += quantity
    return [
        Rollup(*key, *meter, member, used)
        for (key, member), line in lines.items()
        for meter, used in line.items()
    ]


async def without_members(batches: AsyncIterable[list[Rollup]]) -> AsyncIterator[list[Rollup]]:
    """Add up the rollups that differ only in their member. They must come in the order of their key."""
    sums: Counter[Rollup] = Counter()
    async for batch in batches:
        for one in batch:
            sums[replace(one, member="", quantity=0)] += one.quantity
        *whole, last = sums  # the next batch may add to the last
        if whole:
            yield [replace(key, quantity=sums.pop(key)) for key in whole]
    if sums:
        yield [replace(last, quantity=sums[last])]
