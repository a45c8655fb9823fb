import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Literal, Self, TypeVar

from billing.errors import InvalidInputError
from billing.fields import checked_time, checked_zone
from billing.metering.schemas import Bucket, Dimension

T = TypeVar("T")

_BUCKETS: dict[str, Bucket] = {
    "15m": "15m",
    "hour": "hour",
    "1h": "hour",
    "day": "day",
    "1d": "day",
    "month": "month",
}
_DIMENSIONS: dict[str, Dimension | Literal["class"]] = {
    "tenant": "tenant_id",
    "tenant_id": "tenant_id",
    "key": "key_id",
    "key_id": "key_id",
    "model": "model",
    "class": "class",
}
# A plus sign that nobody escaped in the URL arrives as a space.
_OFFSET_AFTER_SPACE = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")


@dataclass(frozen=True, kw_only=True)
class UsageQuery:
    """The range is half-open. Hours, days and months are those of `timezone`."""

    tenant_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    bucket: Bucket = "day"
    group_by: Sequence[Dimension] = ()
    by_class: bool = False
    timezone: tzinfo = UTC

    def __post_init__(self) -> None:
        if self.start and self.end and self.start > self.end:
            raise InvalidInputError("'from' must not be after 'to'.", param="from")

    @property
    def span(self) -> tuple[datetime, datetime]:
        """Only for a query that has both ends."""
        assert self.start
        assert self.end
        return self.start, self.end

    @classmethod
    def parse(
        cls, *, tenant_id: str | None, start: str, end: str, bucket: str, group_by: list[str], timezone: str
    ) -> Self:
        """From text, where an empty value is the default."""
        zone = checked_zone(timezone or "UTC")
        names = ",".join(group_by).replace(",", " ").split()
        groups = dict.fromkeys(_one_of(_DIMENSIONS, name, "group_by") for name in names)
        return cls(
            tenant_id=tenant_id,
            start=parse_time(start, zone, "from") if start else None,
            end=parse_time(end, zone, "to") if end else None,
            bucket=_one_of(_BUCKETS, bucket or "day", "bucket"),
            group_by=[name for name in groups if name != "class"],
            by_class="class" in groups,
            timezone=zone,
        )


def parse_range(start: str, end: str, timezone: str = "") -> tuple[datetime | None, datetime | None]:
    query = UsageQuery.parse(tenant_id=None, start=start, end=end, bucket="", group_by=[], timezone=timezone)
    return query.start, query.end


def _one_of(choices: Mapping[str, T], name: str, param: str) -> T:
    if name not in choices:
        raise InvalidInputError(f"'{param}' takes {', '.join(choices)}; not {name!r}.", param=param)
    return choices[name]


def parse_time(text: str, zone: tzinfo, param: str) -> datetime:
    """One without an offset is in `zone`."""
    try:
        moment = datetime.fromisoformat(_OFFSET_AFTER_SPACE.sub(r"\1+\2", text.strip().upper()))
    except ValueError:
        message = f"'{param}' must be a date or a time such as 2027-01-31T12:00:00Z, not {text!r}."
        raise InvalidInputError(message, param=param) from None
    return checked_time(moment if moment.tzinfo else moment.replace(tzinfo=zone), param)
