from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from billing.amounts import Amount
from billing.caching.schemas import CachePosting, CacheReport
from billing.prices.tiers import Tier
from billing.store.transaction import Page
from billing.tokens import TokenClass, Tokens

Status = Literal["completed", "cancelled", "failed"]
Bucket = Literal["15m", "hour", "day", "month"]
Dimension = Literal["tenant_id", "key_id", "model"]


class Timings(Struct, frozen=True):
    """In milliseconds from the request's arrival, and null where it did not get so far.

    `per_token_ms` is the mean for a token after the first.
    """

    total_ms: float
    started_ms: float | None = None
    first_token_ms: float | None = None
    per_token_ms: float | None = None


class Speculation(Struct, frozen=True):
    """Tokens that were drafted ahead, and those of them that were kept."""

    drafted: int = 0
    accepted: int = 0


class UsageRecord(Struct, frozen=True, kw_only=True):
    """One request. `created_at` is when it was admitted, which fixes its price and its period.

    `estimated` says that an upstream did not report its usage, so Saltgate counted the tokens itself.
    `error` is the code that a failed one ended with.
    """

    id: str
    tenant_id: str
    key_id: str
    model: str
    route: str
    status: Status
    tier: Tier = "default"
    tokens: Tokens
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

    @classmethod
    def with_epoch(cls, row: Mapping[Any, Any]) -> tuple[Self, int]:
        """From a whole row of its table."""
        return cls(**{name: row[name] for name in cls.__struct_fields__}), row["billing_epoch"]

    def waived(self) -> Self:
        """The same request, failed through our fault and so free."""
        return replace(
            self, status="failed", error="database_unavailable", tokens=Tokens(), cost=Amount(), cache=None
        )


class RecordPage(Page[UsageRecord], frozen=True, omit_defaults=True):
    """Newest first. If there is a `pruned_before`, records from before it have been deleted."""

    pruned_before: datetime | None = None


class Receipt(Struct, frozen=True):
    """Kept for a request that had an idempotency key. `reply` is null if the request was cancelled."""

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


class UsageRow(Struct, frozen=True, omit_defaults=True, rename={"token_class": "class"}):
    """The usage of one bucket of time, in one currency, with the fields that it was grouped by.

    A request belongs to no class, so by class only the totals count requests.
    """

    start: datetime
    requests: int
    tokens: Tokens
    cost: Amount
    currency: str
    tenant_id: str | None = None
    key_id: str | None = None
    model: str | None = None
    token_class: TokenClass | None = None
    ttl: str | None = None


class UsageTotals(Struct, frozen=True):
    """`cost` is null if the usage is in several currencies, which cannot be added."""

    requests: int
    tokens: Tokens
    cost: Amount | None
    cost_by_currency: dict[str, Amount]


class UsageReport(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """`from` and `to` are the range that was counted: the one asked for, widened to quarters of an hour."""

    start: datetime | None
    end: datetime | None
    totals: UsageTotals
    data: list[UsageRow]
