"""Usage summed by end user and by tag: by quarter of an hour for reports, and by month for rankings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.months import Calendar
from saltgate.billing.metering.attribution.names import Kind
from saltgate.billing.metering.attribution.tables import ANY_NAME
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.prices.usage import Usage


class AttributedRollup(Struct, frozen=True):
    """A row of `attributed_usage`. All fields but the last two are its key."""

    tenant_id: str
    kind: Kind
    name: str
    start: datetime
    key_id: str
    model: str
    tier: str
    price_id: str
    meter: str
    ttl: str
    quantity: int
    cost: Amount


class NameTotal(NamedTuple):
    """The key of a row of `attributed_spending`."""

    tenant_id: str
    kind: Kind
    month: str
    name: str


def names_of(record: UsageRecord) -> Iterator[tuple[Kind, str]]:
    if record.end_user:
        yield "end_user", record.end_user
    for tag in record.tags or ():
        yield "tag", tag


def roll_up_by_name(records: Iterable[UsageRecord]) -> list[AttributedRollup]:
    """Sum records under each of their names, and once under `ANY_NAME` for each kind that they have."""
    lines: dict[tuple[str, Kind, str, datetime, str, str, str, str], Usage] = defaultdict(Usage)
    costs: dict[object, Amount] = defaultdict(Amount)
    for record in records:
        names = list(names_of(record))
        rest = round_down(record.created_at), record.key_id, record.model, record.tier, record.price_id
        used = [((REQUEST_METER, ""), 1), *(one for one in record.usage.items() if one[1])]
        for kind, name in {*names, *((kind, ANY_NAME) for kind, _ in names)}:
            line = lines[key := (record.tenant_id, kind, name, *rest)]
            costs[key] += record.cost
            for meter, quantity in used:
                line[meter] += quantity
    return [
        AttributedRollup(*key, meter, ttl, quantity, costs[key] if meter == REQUEST_METER else Amount())
        for key, line in lines.items()
        for (meter, ttl), quantity in line.items()
    ]


def costs_by_name(records: Iterable[UsageRecord], calendar: Calendar) -> dict[NameTotal, Amount]:
    costs: dict[NameTotal, Amount] = defaultdict(Amount)
    for record in records:
        month = calendar.month_of(record.created_at).name
        for kind, name in names_of(record):
            costs[NameTotal(record.tenant_id, kind, month, name)] += record.cost
    return costs
