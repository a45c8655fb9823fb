from collections.abc import Mapping
from datetime import datetime
from operator import attrgetter
from typing import Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import force_setattr, replace

from saltgate.billing.caching.schemas import CachePosting, CacheReport
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.prices.tiers import Tier
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Units, Usage

RecordStatus = Literal["completed", "cancelled", "failed"]
Bucket = Literal["15m", "hour", "day", "month"]
Dimension = Literal["tenant_id", "key_id", "model", "end_user", "tag"]

_LONGEST_QUOTE = 400


class Timings(Struct, frozen=True):
    """A request's times in milliseconds from its arrival, and null where it did not get so far.

    It waited until `started_ms`, and the model then read its prompt for `prompt_ms`. Where that is null, the
    model did not tell the two apart, and `started_ms` covers both. `per_token_ms` is the mean for a token
    after the first.
    """

    total_ms: float
    started_ms: float | None = None
    first_token_ms: float | None = None
    per_token_ms: float | None = None
    prompt_ms: float | None = None


class Speculation(Struct, frozen=True):
    """Tokens that were drafted ahead, and those of them that were kept."""

    drafted: int = 0
    accepted: int = 0


class Attempt(Struct, frozen=True, omit_defaults=True):
    """One try at a member, with its times in milliseconds from the request's arrival.

    `upstream_id` is the member's own id for the reply. One that failed has the code of its `error`, and a
    `cause` that quotes nothing of the prompt.
    """

    model: str
    member: str
    began_ms: float
    ended_ms: float
    upstream_id: str | None = None
    error: str | None = None
    cause: str | None = None

    def __post_init__(self) -> None:
        # An upstream chose this text. It must not swell a record, nor have a NUL, which PostgreSQL refuses.
        for name in ("upstream_id", "cause"):
            if text := getattr(self, name):
                force_setattr(self, name, text[:_LONGEST_QUOTE].replace("\0", ""))


class Trace(Struct, frozen=True):
    """What it takes to explain a reply. `requested_model` is the name that was sent, if another served."""

    requested_model: str | None = None
    attempts: list[Attempt] = []


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The settings that a request gave. It has none of the tenant's text, so its lists are counts."""

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    echo: bool = False
    reasoning_budget: int | None = None
    thinking: bool | None = None
    effort: str | None = None
    format: str | None = None
    tool_choice: str | None = None
    tools: int = 0
    stops: int = 0
    logit_biases: int = 0
    bad_words: int = 0
    inputs: int = 0  # of an encoder
    dimensions: int | None = None
    truncates: bool = False


class _Record(Struct, frozen=True, kw_only=True):
    """What both the tenant and the operator may know of a request."""

    id: str
    tenant_id: str
    key_id: str
    model: str
    route: str
    status: RecordStatus
    tier: Tier = "default"
    tokens: Tokens
    units: Units = UNSET
    estimated: bool = False
    price_id: str
    cost: Amount
    currency: str
    created_at: datetime
    finished_at: datetime
    error: str | None = None
    timings: Timings | None = None
    cache: CacheReport | None = None
    speculation: Speculation = Speculation()
    finish_reasons: list[str] | UnsetType = UNSET
    sampling: Sampling | UnsetType = UNSET
    end_user: str | None = None
    tags: list[str] | UnsetType = UNSET

    @property
    def usage(self) -> Usage:
        return Usage.of(self.tokens, self.units)

    @property
    def is_attributed(self) -> bool:
        return bool(self.end_user or self.tags)


class TenantRecord(_Record, frozen=True, kw_only=True):
    """One request. `created_at` is when it was admitted, which fixes its price and its period.

    `estimated` says that the model did not report its usage, so Saltgate counted the tokens itself. `error`
    is the code that a failed one ended with. `finish_reasons` has each that any of its choices ended with.
    """


_tenants_part = attrgetter(*TenantRecord.__struct_fields__)


# Not a subclass of `TenantRecord`, so that a type checker refuses it wherever a tenant is answered.
class UsageRecord(_Record, frozen=True, kw_only=True):
    """One request with all that a `TenantRecord` has, and for the operator alone, who served it and how."""

    member: str | None = None
    trace: Trace | None = None

    def for_tenant(self) -> TenantRecord:
        return TenantRecord(**dict(zip(TenantRecord.__struct_fields__, _tenants_part(self), strict=True)))

    @classmethod
    def with_epoch(cls, row: Mapping[Any, Any]) -> tuple[Self, int]:
        """The record in a whole row of its table, and its billing epoch."""
        return cls(**{name: row[name] for name in cls.__struct_fields__}), row["billing_epoch"]

    def waived(self) -> Self:
        """The same request, failed through our fault and so free."""
        free = replace(self, tokens=Tokens(), units=UNSET, cost=Amount(), cache=None)
        return replace(free, status="failed", error="database_unavailable")


class RecordPage(Page[UsageRecord], frozen=True, omit_defaults=True):
    """A page of records, newest first. Those from before `pruned_before` have been deleted."""

    pruned_before: datetime | None = None


class TenantRecordPage(Page[TenantRecord], frozen=True, omit_defaults=True):
    """A page of records, newest first. Those from before `pruned_before` have been deleted."""

    pruned_before: datetime | None = None


class Receipt(Struct, frozen=True):
    """What a request with an idempotency key leaves. `reply` is null if cancelled, and empty if dropped."""

    tenant_id: str
    key_hash: bytes
    fingerprint: bytes
    request_id: str
    reply: bytes | None
    expires_at: datetime


class Posting(Struct, frozen=True):
    """All that a request leaves in the database."""

    record: UsageRecord
    receipt: Receipt | None = None
    cache: list[CachePosting] = []


class UsageRow(Struct, frozen=True, omit_defaults=True, rename={"meter": "class"}):
    """The usage of one bucket of time, in one currency, with the fields that it was grouped by.

    A request belongs to no class, so by class only the totals count requests. `end_user` or `tag` is null for
    the requests that have none, and "(others)" for those whose names are not listed or not kept.
    """

    start: datetime
    requests: int
    tokens: Tokens
    cost: Amount
    currency: str
    tenant_id: str | None = None
    key_id: str | None = None
    model: str | None = None
    meter: str | None = None
    ttl: str | None = None
    end_user: str | UnsetType | None = UNSET
    tag: str | UnsetType | None = UNSET
    units: Units = UNSET

    @property
    def usage(self) -> Usage:
        return Usage.of(self.tokens, self.units)


class UsageTotals(Struct, frozen=True):
    """The sum of a report's rows. `cost` is null if they are in several currencies, which cannot be added."""

    requests: int
    tokens: Tokens
    cost: Amount | None
    cost_by_currency: dict[str, Amount]
    units: Units = UNSET

    @property
    def usage(self) -> Usage:
        return Usage.of(self.tokens, self.units)


class UsageReport(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """Usage over time. `from` and `to` are the range that was asked for, widened to quarters of an hour.

    A request is in the row of each of its tags, and once in the totals. By end user or tag, `has_more` says
    whether any are not listed, and `next_after` is the `after` of the next page.
    """

    start: datetime | None
    end: datetime | None
    totals: UsageTotals
    data: list[UsageRow]
    has_more: bool | UnsetType = UNSET
    next_after: str | UnsetType = UNSET
