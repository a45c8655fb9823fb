import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Literal, Self, TypeVar

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_time, checked_zone
from saltgate.billing.metering.attribution.names import Kind, wanted_name
from saltgate.billing.metering.schemas import Bucket, Dimension

T = TypeVar("T")

USUAL_TOP = 100
MOST_TOP = 10_000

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
    "end_user": "end_user",
    "tag": "tag",
}
# A plus sign that nobody escaped in the URL arrives as a space.
_OFFSET_AFTER_SPACE = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")


@dataclass(frozen=True, kw_only=True)
class UsageQuery:
    """What a usage report covers: a half-open range, in the hours, days or months of `timezone`.

    By end user or tag it lists the `top` dearest, or as many of those whose names come `after` one.
    """

    tenant_id: str | None = None
    key_id: str | None = None
    model: str | None = None
    end_user: str | None = None
    tag: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    bucket: Bucket = "day"
    group_by: Sequence[Dimension] = ()
    by_class: bool = False
    timezone: tzinfo = UTC
    top: int = USUAL_TOP
    after: str | None = None

    def __post_init__(self) -> None:
        if self.start and self.end and self.start > self.end:
            raise InvalidInputError.of("from", "must not be after 'to'.")
        if (self.end_user or "end_user" in self.group_by) and (self.tag or "tag" in self.group_by):
            problem = "cannot go with an end user in a sum. The list of requests and its export take both."
            raise InvalidInputError.of("tag", problem)
        if not 1 <= self.top <= MOST_TOP:
            raise InvalidInputError.of("top", f"must be from 1 to {MOST_TOP:,}.")
        if self.after is not None and not self.grouped_kind:
            raise InvalidInputError.of("after", "needs a 'group_by' of end_user or tag.")

    @property
    def grouped_kind(self) -> Kind | None:
        return "end_user" if "end_user" in self.group_by else "tag" if "tag" in self.group_by else None

    @property
    def span(self) -> tuple[datetime, datetime]:
        """The start and end of a query that has both."""
        assert self.start
        assert self.end
        return self.start, self.end

    @classmethod
    def parse(
        cls,
        *,
        start: str,
        end: str,
        timezone: str,
        tenant_id: str | None = None,
        key_id: str | None = None,
        model: str | None = None,
        end_user: str | None = None,
        tag: str | None = None,
        top: int = USUAL_TOP,
        after: str | None = None,
        bucket: str = "",
        group_by: Sequence[str] = (),
    ) -> Self:
        """Read a query from text, where an empty value is the default."""
        zone = checked_zone(timezone or "UTC")
        names = ",".join(group_by).replace(",", " ").split()
        groups = dict.fromkeys(_one_of(_DIMENSIONS, name, "group_by") for name in names)
        if "end_user" in groups and not tenant_id:  # two tenants' end users of one name are two
            groups = {"tenant_id": None, **groups}
        return cls(
            tenant_id=tenant_id,
            key_id=key_id or None,
            model=model or None,
            end_user=wanted_name(end_user),
            tag=wanted_name(tag),
            top=top,
            after=wanted_name(after) or after,
            start=parse_time(start, zone, "from") if start else None,
            end=parse_time(end, zone, "to") if end else None,
            bucket=parse_bucket(bucket),
            group_by=[name for name in groups if name != "class"],
            by_class="class" in groups,
            timezone=zone,
        )


def parse_bucket(text: str) -> Bucket:
    return _one_of(_BUCKETS, text or "day", "bucket")


def parse_range(start: str, end: str, timezone: str = "") -> tuple[datetime | None, datetime | None]:
    query = UsageQuery.parse(start=start, end=end, timezone=timezone)
    return query.start, query.end


def _one_of(choices: Mapping[str, T], name: str, param: str) -> T:
    if name not in choices:
        raise InvalidInputError.of(param, f"takes {', '.join(choices)}; not {name!r}.")
    return choices[name]


def parse_time(text: str, zone: tzinfo, param: str) -> datetime:
    """Read a date or a time that somebody sent. One without an offset is in `zone`."""
    try:
        moment = datetime.fromisoformat(_OFFSET_AFTER_SPACE.sub(r"\1+\2", text.strip().upper()))
    except ValueError:
        problem = f"must be a date or a time such as 2027-01-31T12:00:00Z, not {text!r}."
        raise InvalidInputError.of(param, problem) from None
    return checked_time(moment if moment.tzinfo else moment.replace(tzinfo=zone), param)
