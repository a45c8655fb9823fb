"""Usage summed by quarter of an hour, which makes a day exact in every time zone."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from billing.clock import UNIX_EPOCH
from billing.metering.schemas import UsageRecord

WIDTH = timedelta(minutes=15)
REQUEST_METER = "request"


class RollupKey(NamedTuple):
    tenant_id: str
    start: datetime
    billing_epoch: int
    key_id: str
    model: str
    tier: str
    price_id: str
    meter: str
    ttl: str


def round_down(moment: datetime, width: timedelta = WIDTH) -> datetime:
    return UNIX_EPOCH + (moment - UNIX_EPOCH) // width * width


def round_up(moment: datetime, width: timedelta = WIDTH) -> datetime:
    return UNIX_EPOCH - (UNIX_EPOCH - moment) // width * width


def roll_up(
    records_and_epochs: Iterable[tuple[UsageRecord, int]], width: timedelta = WIDTH
) -> Counter[RollupKey]:
    quantities: Counter[RollupKey] = Counter()
    for record, epoch in records_and_epochs:
        start = round_down(record.created_at, width)
        line = (record.tenant_id, start, epoch, record.key_id, record.model, record.tier, record.price_id)
        for meter, ttl, quantity in ((REQUEST_METER, "", 1), *record.tokens.counts()):
            if quantity:
                quantities[RollupKey(*line, meter, ttl)] += quantity
    return quantities
