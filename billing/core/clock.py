"""The injected clock, and conversions and rounding of times."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
QUARTER_HOUR = timedelta(minutes=15)  # the width of a rollup; every time zone's day is made of them
_MILLISECOND = timedelta(milliseconds=1)


def system_clock() -> datetime:
    return datetime.now(UTC)


def milliseconds(moment: datetime) -> int:
    return (moment - UNIX_EPOCH) // _MILLISECOND


def from_milliseconds(unix_ms: int) -> datetime:
    return UNIX_EPOCH + unix_ms * _MILLISECOND


def round_down(moment: datetime, width: timedelta = QUARTER_HOUR) -> datetime:
    return UNIX_EPOCH + (moment - UNIX_EPOCH) // width * width


def round_up(moment: datetime, width: timedelta = QUARTER_HOUR) -> datetime:
    return UNIX_EPOCH - (UNIX_EPOCH - moment) // width * width
