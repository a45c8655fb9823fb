from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple, Self


class Month(NamedTuple):
    """A calendar month in some time zone. Its ends are in UTC, so that their difference is real time."""

    name: str
    start: datetime
    end: datetime

    @classmethod
    def containing(cls, moment: datetime, zone: tzinfo) -> Self:
        local = moment.astimezone(zone)
        first = datetime(local.year, local.month, 1, tzinfo=zone)
        following = (first + timedelta(days=31)).replace(day=1)
        return cls(f"{first:%Y-%m}", first.astimezone(UTC), following.astimezone(UTC))

    def before(self, zone: tzinfo) -> Self:
        return self.containing(self.start - timedelta.resolution, zone)
