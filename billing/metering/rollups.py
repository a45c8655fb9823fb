"""Usage summed by quarter of an hour, which makes a day exact in every time zone."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec import Struct

from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.prices.usage import Usage

REQUEST_METER = "request"  # counts requests, and has no rate


class Rollup(Struct, frozen=True):
    """A row of the rollups. All fields but `quantity` are its key."""

    tenant_id: str
    start: datetime
    billing_epoch: int
    key_id: str
    model: str
    tier: str
    price_id: str
    meter: str
    ttl: str
    quantity: int


def roll_up(
    records_and_epochs: Iterable[tuple[UsageRecord, int]], width: timedelta = QUARTER_HOUR
) -> list[Rollup]:
    """Sum records, each with its billing epoch, by everything that a rollup is keyed by."""
    lines: dict[tuple[str, datetime, int, str, str, str, str], Usage] = defaultdict(Usage)
    for record, epoch in records_and_epochs:
        start = round_down(record.created_at, width)
        line = lines[
            record.tenant_id, start, epoch, record.key_id, record.model, record.tier, record.price_id
        ]
        line[REQUEST_METER, ""] += 1
        for meter, quantity in record.usage.items():
            if quantity:
                line[meter] += quantity
    return [Rollup(*key, *meter, used) for key, line in lines.items() for meter, used in line.items()]
