from datetime import datetime
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from billing.amounts import Amount
from billing.caching.schemas import CachePosting
from billing.tokens import Tokens

Status = Literal["completed", "cancelled", "failed"]
Bucket = Literal["15m", "hour", "day", "month"]
Dimension = Literal["tenant_id", "key_id", "model"]


class UsageRecord(Struct, frozen=True, kw_only=True):
    """One request. `created_at` is when it was admitted, which fixes its price and its period.

    `estimated` says that an upstream did not report its usage, so Saltgate counted the tokens itself.
    """

    id: str
    tenant_id: str
    key_id: str
    model: str
    route: str
    status: Status
    tier: str = "default"
    tokens: Tokens
    estimated: bool = False
    price_id: str
    cost: Amount
    currency: str
    created_at: datetime
    finished_at: datetime

    def waived(self) -> Self:
        """The same request, failed through our fault and so free."""
        return replace(self, status="failed", tokens=Tokens(), cost=Amount())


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


class UsageRow(Struct, frozen=True, omit_defaults=True):
    """The usage of one bucket of time, in one currency, with the fields that it was grouped by."""

    start: datetime
    requests: int
    tokens: Tokens
    cost: Amount
    currency: str
    tenant_id: str | None = None
    key_id: str | None = None
    model: str | None = None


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
