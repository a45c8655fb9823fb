"""The range of time that a page reports on, from its URL."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.months import Calendar
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.schemas import Bucket

QUICK_RANGES = {"24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days"}
RANGES = {name: f"Last {label}" for name, label in QUICK_RANGES.items()} | {
    "month": "This month",
    "last-month": "Last month",
    "custom": "Between dates",
}
USUAL_RANGE = "30d"

_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
_LONGEST: dict[Bucket, timedelta] = {
    "15m": 8 * _DAY,
    "hour": 32 * _DAY,
    "day": 800 * _DAY,
    "month": 3700 * _DAY,
}


def query_for(
    filters: Mapping[str, Any], now: datetime, zone: tzinfo, calendar: Calendar | None = None, **more: Any
) -> UsageQuery:
    """A query from `filters`: a `range`, the dates `from` and `through` for a custom one, and a `bucket`.

    Months are those of `calendar`, or else of `zone`.
    """
    start, end = _span(filters, now, zone, calendar or Calendar(str(zone)))
    length = end - start
    bucket: Bucket = filters.get("bucket") or (
        "hour" if length <= 3 * _DAY else "day" if length <= 400 * _DAY else "month"
    )
    if length > _LONGEST[bucket]:
        advice = "a shorter range" if bucket == "month" else "a longer step"
        message = f"This step fits up to {_LONGEST[bucket].days:,} days. Choose {advice}."
        raise InvalidInputError(message, param="bucket")
    return UsageQuery(start=start, end=end, bucket=bucket, timezone=zone, **more)


def quick_range(query: Mapping[str, str], usual: str = USUAL_RANGE) -> str:
    if (name := query.get("range") or usual) not in QUICK_RANGES:
        raise InvalidInputError(f"'range' takes {', '.join(QUICK_RANGES)}; not {name!r}.")
    return name


def _span(
    filters: Mapping[str, Any], now: datetime, zone: tzinfo, calendar: Calendar
) -> tuple[datetime, datetime]:
    local, name = now.astimezone(zone), filters.get("range") or USUAL_RANGE
    if name == "custom":
        first, last = filters.get("from"), filters.get("through") or local.date()
        if not first or first > last:
            raise InvalidInputError(f"Expected a date up to {last}.", param="from")
        return _midnight(first, zone), _midnight(last + _DAY, zone)
    if name == "24h":
        end = local.replace(minute=0, second=0, microsecond=0).astimezone(UTC) + _HOUR
        return end - _DAY, end
    if name in QUICK_RANGES:
        tomorrow = local.date() + _DAY
        return _midnight(tomorrow - int(name.removesuffix("d")) * _DAY, zone), _midnight(tomorrow, zone)
    month = calendar.month_of(now)
    if name == "last-month":
        month = calendar.month_before(month)
    return month.start, month.end


def _midnight(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)
