"""The one definition of a month and of a day, for budgets, alerts, plans, invoices and the console."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

from msgspec import Struct

from saltgate.billing.core.errors import InvalidInputError

_WIDEST_OFFSET = timedelta(hours=14)


class Month(NamedTuple):
    """A month that ends at midnight in `timezone`. Its ends are in UTC, so their difference is real time."""

    name: str
    start: datetime
    end: datetime
    timezone: str

    def share(self, start: datetime, end: datetime) -> Fraction:
        """How much of the month lies between two moments."""
        within = max(min(end, self.end) - max(start, self.start), timedelta())
        return Fraction(within // timedelta.resolution, (self.end - self.start) // timedelta.resolution)


class Day(NamedTuple):
    """A day of a billing month, in the month's time zone. Its ends are in UTC."""

    name: str
    start: datetime
    end: datetime
    month: Month


class EarlierZone(Struct, frozen=True):
    """A former billing time zone, in which months up to and including `last_month` ("2027-01") end."""

    timezone: str
    last_month: str


class Calendar(Struct, frozen=True):
    """The billing months. Each starts where the last ended, so a new time zone leaves no gap or overlap."""

    timezone: str = "UTC"
    earlier_zones: tuple[EarlierZone, ...] = ()  # oldest first

    def month_of(self, moment: datetime) -> Month:
        month = _month(self, number := _number_in_utc(moment))
        if month.start <= moment < month.end:
            return month
        return _month(self, number - 1 if moment < month.start else number + 1)

    def month_named(self, name: str) -> Month:
        return _month(self, _number(name))

    def months(self, start: datetime, end: datetime) -> Iterator[Month]:
        """The month of `start` and those after it, as far as they begin before `end`."""
        month = self.month_of(start)
        while month.start < end:
            yield month
            month = self.month_of(month.end)

    def day_of(self, moment: datetime) -> Day:
        """The day of `moment`. In a new time zone, a month's first day is longer or shorter than others."""
        month = self.month_of(moment)
        return _day(month, moment.astimezone(ZoneInfo(month.timezone)).date())

    def day_named(self, day: date) -> Day:
        return _day(self.month_named(f"{day:%Y-%m}"), day)

    def month_before(self, month: Month) -> Month:
        return self.month_of(month.start - timedelta.resolution)

    def moved_to(self, timezone: str, now: datetime) -> Self:
        """The calendar with a new time zone. The month in progress and earlier ones keep their ends."""
        month = self.month_of(now)
        past = [one for one in self.earlier_zones if one.last_month < month.name]
        kept = [] if month.timezone == timezone else [EarlierZone(month.timezone, month.name)]
        return type(self)(timezone, (*past, *kept))

    def timezone_of(self, month_name: str) -> str:
        ending_it = (one.timezone for one in self.earlier_zones if month_name <= one.last_month)
        return next(ending_it, self.timezone)


def is_month_name(text: str) -> bool:
    return bool(re.fullmatch(r"(19|[2-8][0-9])[0-9]{2}-(0[1-9]|1[0-2])", text))


def check_month_filter(name: str | None) -> None:
    if name and not is_month_name(name):
        raise InvalidInputError.of("month", f"must be a month such as 2027-01, not {name!r}.")


def month_name_after(name: str, months: int) -> str:
    return _name(_number(name) + months)


def depends_on_the_zone(moment: datetime) -> bool:
    """Whether calendars in different time zones can put `moment` in different months."""
    return _number_in_utc(moment - _WIDEST_OFFSET) != _number_in_utc(moment + _WIDEST_OFFSET)


def _number_in_utc(moment: datetime) -> int:
    """The month of `moment` in UTC, counted from January of the year 0."""
    utc = moment.astimezone(UTC)
    return utc.year * 12 + utc.month - 1


@lru_cache(maxsize=1024)
def _month(calendar: Calendar, number: int) -> Month:
    before, own = (calendar.timezone_of(_name(one)) for one in (number - 1, number))
    return Month(_name(number), _first_midnight(number, before), _first_midnight(number + 1, own), own)


@lru_cache(maxsize=1024)
def _day(month: Month, local_date: date) -> Day:
    first = date.fromisoformat(f"{month.name}-01")
    own = max(local_date, first)
    start = month.start if own == first else max(_midnight(own, month.timezone), month.start)
    return Day(own.isoformat(), start, _midnight(own + timedelta(days=1), month.timezone), month)


def _name(number: int) -> str:
    return f"{number // 12:04}-{number % 12 + 1:02}"


def _number(name: str) -> int:
    return int(name[:4]) * 12 + int(name[5:]) - 1


def _first_midnight(number: int, timezone: str) -> datetime:
    return _midnight(date(number // 12, number % 12 + 1, 1), timezone)


def _midnight(day: date, timezone: str) -> datetime:
    return datetime.combine(day, time(), ZoneInfo(timezone)).astimezone(UTC)
