from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.prices.tokens import Tokens

REMEMBERED_MS = 3_600_000
"""How long after its end a lease is still known, so that a miss can be put down to that."""

MissReason = Literal[
    "declined", "too_short", "expired", "shorter_ttl", "no_snapshot", "differs", "not_cached"
]


class LeaseSpan(Struct, frozen=True, array_like=True):
    """A lease on the tokens from `start` to `stop`, for a TTL in seconds. It has ended at `expires_ms`.

    If the two are equal, it is on the snapshot at that offset and on all the blocks before it.
    """

    start: int
    stop: int
    ttl: int
    expires_ms: int


class Grant(Struct, frozen=True, tag=True):
    """Leases that were bought or renewed. Granting them again, or in another order, changes nothing.

    A block has only the lease that ends last. That is its longest too: no shorter one is sold meanwhile.
    """

    prefix: Prefix
    spans: list[LeaseSpan]


class LeaseSegment(Struct, frozen=True, array_like=True):
    """Blocks up to `stop` that share one lease, live or expired, or none. `writers` are about to buy one."""

    stop: int
    writers: int = 0
    ttl: int = 0
    expires_ms: int = 0

    def covers(self, ttl: int, at_ms: int) -> bool:
        return at_ms < self.expires_ms and ttl <= self.ttl


class LeasedTokens(Struct, frozen=True, array_like=True):
    """Tokens in distinct blocks, and the room of distinct snapshots, that are leased or about to be."""

    by_tenant: int = 0
    by_tenant_in_model: int = 0


class Coverage(Struct, frozen=True, array_like=True):
    """The leases on a prefix. If it `forks`, a leased prompt goes on differently where `segments` end.

    `snapshots` are in order, and each is the lease on the snapshot at its `stop`.
    """

    segments: list[LeaseSegment] = []
    forks: bool = False
    known_messages: int = 0
    leased: LeasedTokens = LeasedTokens()
    snapshots: list[LeaseSegment] = []


class CacheMiss(Struct, frozen=True, omit_defaults=True):
    reason: MissReason
    message: str
    message_index: int | None = None


class CacheReport(Struct, frozen=True):
    """How a request used the cache.

    `matched_tokens` were found, under a lease or not. `reused_tokens` did not have to be computed.
    """

    reused_tokens: int = 0
    matched_tokens: int = 0
    written_tokens: dict[str, int] = {}
    miss: CacheMiss | None = None


class CacheUse(Struct, frozen=True):
    """One prompt, kept for advice. `marked` is its last breakpoint, or 0. `reads` are those under a lease.

    Only a model that resumes from them has `snapshots`: the breakpoints, or where an implicit one would be.
    """

    id: str
    tenant_id: str
    key_id: str
    price_id: str
    at_ms: int
    block_size: int
    block_hashes: str = field(name="trail")  # its name in the spool
    marked: int
    tokens: Tokens
    reads: list[LeaseSpan]
    writes: list[LeaseSpan]
    tier: str = "default"
    snapshots: list[int] | None = None


class CachePosting(Struct, frozen=True):
    """What one prompt leaves in the database. Leases that it may supersede stop at `earlier_stops`."""

    grant: Grant | None = None
    earlier_stops: list[int] = []
    use: CacheUse | None = None


class Lease(Struct, frozen=True):
    """A lease on the tokens from `start` to `stop` of a prompt. `request_id` last bought or renewed it.

    Leases overlap where their prompts begin alike.
    """

    id: str
    tenant_id: str
    model: str
    start: int
    stop: int
    ttl: str
    expires_at: datetime
    request_id: str


class CacheQuota(Struct, frozen=True):
    """A tenant's leases on a model. With a `cache_tokens` limit, `used_tokens` counts all models."""

    model: str
    leased_tokens: int
    used_tokens: int
    quota_tokens: int
    block_size: int
