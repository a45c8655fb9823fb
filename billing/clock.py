from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def system_clock() -> datetime:
    return datetime.now(UTC)


def milliseconds(moment: datetime) -> int:
    return (moment - UNIX_EPOCH) // _MILLISECOND


def from_milliseconds(unix_ms: int) -> datetime:
    return UNIX_EPOCH + unix_ms * _MILLISECOND
