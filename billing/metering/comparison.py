"""The period that a report is compared with."""

from datetime import UTC, datetime, time, timedelta, tzinfo

from saltgate.billing.core.clock import round_up
from saltgate.billing.core.months import Calendar

_TICK = timedelta.resolution


def previous_period(
    start: datetime, end: datetime, now: datetime, zone: tzinfo, calendar: Calendar
) -> tuple[datetime, datetime]:
    """As many months, days or hours as the range has, up to its start.

    While the range is not over, the previous one is cut off as far into it as `now` is, to the quarter of an
    hour. Months are billing's if `zone` is, and days are counted by the clock, so noon is compared with noon.
    """
    calendars = [calendar] * (calendar.timezone == str(zone)) + [Calendar(str(zone))]
    earlier = next(filter(None, (_months_before(start, end, one) for one in calendars)), None)
    has_whole_days = _on_the_clock(start, zone).time() == _on_the_clock(end, zone).time() == time()
    clock = zone if earlier or has_whole_days else UTC
    earlier = earlier or _moved(start, _between(end, start, clock), clock)
    if now >= end:
        return earlier, start
    elapsed = _between(start, max(start, round_up(now)), clock)
    return earlier, min(start, _moved(earlier, elapsed, clock))


def _months_before(start: datetime, end: datetime, calendar: Calendar) -> datetime | None:
    """The start of as many months before the range, or `None` unless it is made of whole months."""
    month = earlier = calendar.month_of(start)
    if month.start != start or calendar.month_of(end - _TICK).end != end:
        return None
    while month.start < end:
        month, earlier = calendar.month_of(month.end), calendar.month_before(earlier)
    return earlier.start


def _on_the_clock(moment: datetime, zone: tzinfo) -> datetime:
    return moment.astimezone(zone).replace(tzinfo=None)


def _between(first: datetime, second: datetime, zone: tzinfo) -> timedelta:
    return _on_the_clock(second, zone) - _on_the_clock(first, zone)


def _moved(moment: datetime, by: timedelta, zone: tzinfo) -> datetime:
    return (_on_the_clock(moment, zone) + by).replace(tzinfo=zone).astimezone(UTC)
