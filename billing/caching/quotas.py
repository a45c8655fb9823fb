"""Which of a prompt's breakpoints fit the tenant's quota and the model's pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from saltgate.billing.caching.breakpoints import Breakpoint
from saltgate.billing.caching.classes import TokenRange, classify, reusable_tokens
from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.schemas import Coverage, LeasedTokens
from saltgate.billing.caching.snapshots import covering, purchases_of

DeclineReason = Literal["quota", "implicit_share", "pool", "disk", "retirement"]

_UNLIMITED = 2**52
_ANY = LeasedTokens(_UNLIMITED, _UNLIMITED)


@dataclass(frozen=True)
class CacheCapacity:
    """How many tokens may be leased in a model's `pool`, and by one tenant.

    A tenant's `own_quota` is for all models together. Without one, it has `default_share` of each pool.
    One prompt could add `free` tokens a moment ago. The engine decides, and may have refused a write that
    ends at `refused_at`.
    """

    pool: int
    free: int
    own_quota: int | None
    default_share: float
    takes_writes: bool = True
    refused_at: int | None = None

    @property
    def quota(self) -> int:
        return int(self.pool * self.default_share) if self.own_quota is None else self.own_quota

    @property
    def share(self) -> float:
        """The quota as a part of the pool."""
        return self.quota / max(1, self.pool)

    def used(self, leased: LeasedTokens) -> int:
        return leased.by_tenant_in_model if self.own_quota is None else leased.by_tenant


@dataclass(frozen=True)
class WritePlan:
    """The breakpoints that were `accepted`, and why the rest were declined.

    The writes lie between `start` and `stop`, and fit while the tenant has no more than `most_before`.
    """

    accepted: list[Breakpoint]
    declined_by: DeclineReason | None = None
    start: int = 0
    stop: int = 0
    most_before: LeasedTokens = _ANY
    snapshots: tuple[int, ...] = ()


def plan_writes(
    length: int, breakpoints: Sequence[Breakpoint], coverage: Coverage, at_ms: int, capacity: CacheCapacity
) -> WritePlan | None:
    """Choose the breakpoints that fit. Return `None` while another request writes what this could read."""
    parts = [one for one in classify(length, breakpoints, coverage.segments, at_ms) if not one.is_leased]
    if any(part.found.writers for part in parts):
        return None

    def tokens_added(writes: list[TokenRange]) -> int:
        return sum(part.size for part in writes if not part.found.covers(0, at_ms))

    return _fit(breakpoints, parts, tokens_added, coverage.leased, capacity)


def plan_snapshots(
    prefix: Prefix,
    length: int,
    breakpoints: Sequence[Breakpoint],
    coverage: Coverage,
    at_ms: int,
    capacity: CacheCapacity,
) -> WritePlan | None:
    """`plan_writes` for a model that resumes only from snapshots. It waits for those, and not for blocks."""
    reusable = reusable_tokens(length, prefix.block_size)
    segments = covering(coverage.snapshots, breakpoints, reusable, at_ms)
    parts = [one for one in classify(length, breakpoints, segments, at_ms) if not one.is_leased]
    if any(one.writers and parts[0].start < one.stop <= reusable for one in coverage.snapshots):
        return None
    blocks = classify(length, breakpoints, coverage.segments, at_ms)
    uncounted = [one for one in blocks if not (one.found.writers or one.found.covers(0, at_ms))]
    live = {one.stop for one in coverage.snapshots if one.covers(0, at_ms)}

    def tokens_added(writes: list[TokenRange]) -> int:
        own = sum(one.size for one in uncounted if one.breakpoint is writes[-1].breakpoint)
        return own + (0 if writes[-1].stop in live else prefix.snapshot_tokens)

    plan = _fit(breakpoints, parts, tokens_added, coverage.leased, capacity)
    offsets = tuple(span.stop for span in purchases_of(parts, at_ms) if span.stop <= plan.stop)
    return WritePlan(plan.accepted, plan.declined_by, 0, plan.stop, plan.most_before, offsets)


def _fit(
    breakpoints: Sequence[Breakpoint],
    parts: list[TokenRange],
    tokens_added: Callable[[list[TokenRange]], int],
    leased: LeasedTokens,
    capacity: CacheCapacity,
) -> WritePlan:
    plan, fresh = WritePlan([]), 0
    for breakpoint in breakpoints:
        writes = [part for part in parts if part.breakpoint is breakpoint]
        start, stop = (parts[0].start, writes[-1].stop) if writes else (plan.start, plan.stop)
        most_before = plan.most_before
        if writes and capacity.refused_at and stop >= capacity.refused_at:
            return WritePlan(plan.accepted, "pool", plan.start, plan.stop, most_before)
        if writes and (added := tokens_added(writes)):
            fresh += added
            if reason := _decline_reason(breakpoint, fresh, leased, capacity):
                # The later ones go with it: their blocks are of no use without these.
                return WritePlan(plan.accepted, reason, plan.start, plan.stop, most_before)
            most_before = _most_before(breakpoint, fresh, capacity)
        plan = WritePlan([*plan.accepted, breakpoint], None, start, stop, most_before)
    return plan


def _decline_reason(
    breakpoint: Breakpoint, fresh: int, leased: LeasedTokens, capacity: CacheCapacity
) -> DeclineReason | None:
    if not capacity.takes_writes:
        return "disk"
    if not capacity.pool:
        return "pool"
    if capacity.used(leased) + fresh > _quota_for(breakpoint, capacity):
        return "quota" if capacity.used(leased) + fresh > capacity.quota else "implicit_share"
    return "pool" if fresh > capacity.free else None


def _most_before(breakpoint: Breakpoint, fresh: int, capacity: CacheCapacity) -> LeasedTokens:
    counter = "by_tenant_in_model" if capacity.own_quota is None else "by_tenant"
    quota_left = {counter: _quota_for(breakpoint, capacity) - fresh}
    return replace(_ANY, **quota_left)


def _quota_for(breakpoint: Breakpoint, capacity: CacheCapacity) -> int:
    return capacity.quota // 2 if breakpoint.is_implicit else capacity.quota
