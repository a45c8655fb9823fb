from datetime import datetime

from msgspec import Struct

from saltgate.billing.activity.histogram import Histogram, Percentiles


class ActivityCounts(Struct):
    """Latency histograms, and the numbers of `failures` and `refusals` by error code."""

    first_token: Histogram = {}
    per_token: Histogram = {}
    failures: dict[str, int] = {}
    refusals: dict[str, int] = {}


class ActivityRollup(Struct, frozen=True):
    """What one worker saw of one model in a quarter of an hour. Refusals are under no model."""

    start: datetime
    worker_id: str
    model: str
    counts: ActivityCounts


class Refusal(Struct, kw_only=True):
    """`count` requests that were refused alike within a minute, with the first one's message.

    `tenant_id` is null if the key was not known. `message` is null where it might quote the prompt.
    """

    id: str
    tenant_id: str | None
    key_id: str | None
    route: str
    status: int
    code: str
    param: str | None
    message: str | None
    count: int
    created_at: datetime


class Activity(Struct, frozen=True):
    """Percentiles of completed requests' times, within 2%, and counts of errors by their code."""

    first_token_ms: Percentiles | None
    per_token_ms: Percentiles | None
    failures: dict[str, int]
    refusals: dict[str, int]


class ActivityRow(Activity, frozen=True):
    start: datetime


class ActivityReport(Struct, frozen=True):
    totals: Activity
    models: dict[str, Activity]
    data: list[ActivityRow]
