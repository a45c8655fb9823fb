"""The queries of OpenAI's usage and costs. A tenant is an organization with one project, of the same id."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from msgspec import Meta, Struct

from saltgate.billing.core.clock import UNIX_EPOCH, round_down, round_up
from saltgate.billing.metering.metered import MeteredUsage
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.tiers import openai_name
from saltgate.gateway.errors import invalid
from saltgate.gateway.validation import validated

UnixTime = Annotated[int, Meta(ge=0, le=2**37)]
_Shared = Literal["project_id", "user_id", "api_key_id", "api_source", "completion_window"]

_WIDTHS = {"1m": timedelta(minutes=1), "1h": timedelta(hours=1), "1d": timedelta(days=1)}
_FILTERS = {
    "project_ids": "project_id",
    "user_ids": "user_id",
    "api_key_ids": "api_key_id",
    "models": "model",
    "model_families": "model_family",
    "line_items": "line_item",
}
_METER_NAMES = {"uncached": "input", "cache_read": "cached input", "cache_write": "cache write"}


class Window(NamedTuple):
    """One page of whole buckets, which begin at round times of UTC."""

    start: datetime
    end: datetime
    width: timedelta
    has_more: bool


class _Query(Struct, frozen=True, kw_only=True):
    limits: ClassVar[dict[str, tuple[int, int]]]  # of buckets on a page: the default and the most

    start_time: UnixTime
    end_time: UnixTime | None = None
    page: UnixTime | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    bucket_width: Literal["1m", "1h", "1d"] = "1d"
    project_ids: list[str] = []
    api_key_ids: list[str] = []
    api_source: Literal["agents_api", "unlabeled"] | None = None

    @classmethod
    def parse(cls, query: Iterable[tuple[str, str]]) -> Self:
        """Reads a query string, in which a list comes as `name[]=` or `name=`, once for each item."""
        fields: Json = {}
        for key, value in query:
            if (name := key.removesuffix("[]")) == "group_by" or name in _FILTERS:
                fields.setdefault(name, []).append(value)
            else:
                fields[name] = value
        return validated(cls, fields, strict=False)

    def window(self, now: datetime) -> Window:
        if self.bucket_width not in self.limits:
            raise invalid("bucket_width", f"'bucket_width' must be {' or '.join(self.limits)}.")
        width, (default, most) = _WIDTHS[self.bucket_width], self.limits[self.bucket_width]
        if (self.limit or default) > most:
            raise invalid("limit", f"'limit' may be at most {most} for buckets of {self.bucket_width}.")
        if self.end_time is not None and self.end_time < self.start_time:
            raise invalid("end_time", "'end_time' must not be before 'start_time'.")
        start = round_down(_moment(max(self.start_time, self.page or 0)), width)
        end = round_up(now if self.end_time is None else _moment(self.end_time), width)
        page_end = start + width * (self.limit or default)
        return Window(start, min(end, page_end), width, has_more=page_end < end)

    def matches(self, labels: Json) -> bool:
        wanted = {label: getattr(self, name, None) for name, label in _FILTERS.items()}
        exact = {name: getattr(self, name, None) for name in ("batch", "api_source")}
        is_listed = all(labels[label] in values for label, values in wanted.items() if values)
        return is_listed and all(value in (None, labels[name]) for name, value in exact.items())


class CompletionsQuery(_Query, frozen=True, kw_only=True):
    limits: ClassVar = {"1m": (60, 1440), "1h": (24, 168), "1d": (7, 31)}

    group_by: list[Literal[_Shared, "model", "batch", "service_tier"]] = []
    user_ids: list[str] = []
    models: list[str] = []
    batch: bool | None = None


class CostsQuery(_Query, frozen=True, kw_only=True):
    limits: ClassVar = {"1d": (7, 180)}

    group_by: list[Literal[_Shared, "line_item", "model_family"]] = []
    model_families: list[str] = []
    line_items: list[str] = []


def labels_of(line: MeteredUsage, tenant_id: str) -> Json:
    """All that a query can filter or group by."""
    model, tier = line.price.model, "" if line.tier == "default" else f", {line.tier}"
    return {
        "project_id": tenant_id,
        "user_id": None,
        "api_key_id": line.owner_id,
        "model": model,
        "model_family": model,
        "line_item": f"{model}, {_METER_NAMES.get(line.meter, line.meter)} {line.ttl}".rstrip() + tier,
        "service_tier": openai_name(line.tier),
        "batch": line.tier == "batch",
        "api_source": "unlabeled",
        "completion_window": "unlabeled",
    }


def _moment(unix_time: int) -> datetime:
    return UNIX_EPOCH + timedelta(seconds=unix_time)
