"""Which of a prompt's breakpoints fit the tenant's quota and the model's pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from billing.caching.breakpoints import Breakpoint
from billing.caching.classes import Part, classify, reusable_tokens
from billing.caching.prefixes import Prefix
from billing.caching.schemas import Coverage, Leased
from billing.caching.snapshots import covering, purchases_of

Obstacle = Literal["quota", "implicit_share", "pool", "disk"]

_UNLIMITED = 2**52
_ANY = Leased(_UNLIMITED, _UNLIMITED, _UNLIMITED)


@dataclass(frozen=True)
class Room:
    """A tenant's `own_quota` is for all models together. Without one, it has a share of each model's pool."""

    pool: int
    own_quota: int | None
    default_share: float
    takes_writes: bool = True

    @property
    def quota(self) -> int:
        return int(self.pool * self.default_share) if self.own_quota is None else self.own_quota

    def used(self, leased: Leased) -> int:
        return leased.by_tenant_in_model if self.own_quota is None else leased.by_tenant


@dataclass(frozen=True)
class Plan:
    """The writes lie between `start` and `stop`, and fit while no more than `most_before` is leased."""

    accepted: list[Breakpoint]
    declined_by: Obstacle | None = None
    start: int = 0
    stop: int = 0
    most_before: Leased = _ANY
    snapshots: tuple[int, ...] = ()


def plan_writes(
    length: int, breakpoints: Sequence[Breakpoint], coverage: Coverage, at_ms: int, room: Room
) -> Plan | None:
    """`None` while another request is writing what this one could then read."""
    parts = [one for one in classify(length, breakpoints, coverage.stretches, at_ms) if not one.is_leased]
    if any(part.found.writers for part in parts):
        return None

    def room_taken(writes: list[Part]) -> int:
        return sum(part.size for part in writes if not part.found.covers(0, at_ms))

    return _fit(breakpoints, parts, room_taken, coverage.leased, room)


def plan_snapshots(
    prefix: Prefix, length: int, breakpoints: Sequence[Breakpoint], coverage: Coverage, at_ms: int, room: Room
) -> Plan | None:
    """`plan_writes` for a model that resumes only from snapshots. Shared blocks are no reason to wait."""
    reusable = reusable_tokens(length, prefix.block_size)
    stretches = covering(coverage.snapshots, breakpoints, reusable, at_ms)
    parts = [one for one in classify(length, breakpoints, stretches, at_ms) if not one.is_leased]
    if any(one.writers and parts[0].start < one.stop <= reusable for one in coverage.snapshots):
        return None
    blocks = classify(length, breakpoints, coverage.stretches, at_ms)
    uncounted = [one for one in blocks if not (one.found.writers or one.found.covers(0, at_ms))]
    live = {one.stop for one in coverage.snapshots if one.covers(0, at_ms)}

    def room_taken(writes: list[Part]) -> int:
        own = sum(one.size for one in uncounted if one.breakpoint is writes[-1].breakpoint)
        return own + (0 if writes[-1].stop in live else prefix.snapshot_tokens)

    plan = _fit(breakpoints, parts, room_taken, coverage.leased, room)
    offsets = tuple(span.stop for span in purchases_of(parts, at_ms) if span.stop <= plan.stop)
    return Plan(plan.accepted, plan.declined_by, 0, plan.stop, plan.most_before, offsets)


def _fit(
    breakpoints: Sequence[Breakpoint],
    parts: list[Part],
    room_taken: Callable[[list[Part]], int],
    leased: Leased,
    room: Room,
) -> Plan:
    plan, fresh = Plan([]), 0
    for breakpoint in breakpoints:
        writes = [part for part in parts if part.breakpoint is breakpoint]
        start, stop = (parts[0].start, writes[-1].stop) if writes else (plan.start, plan.stop)
        most_before = plan.most_before
        if writes and (added := room_taken(writes)):
            fresh += added
            if obstacle := _obstacle(breakpoint, fresh, leased, room):
                # The later ones go with it: their blocks are of no use without these.
                return Plan(plan.accepted, obstacle, plan.start, plan.stop, most_before)
            most_before = _most_before(breakpoint, fresh, room)
        plan = Plan([*plan.accepted, breakpoint], None, start, stop, most_before)
    return plan


def _obstacle(breakpoint: Breakpoint, fresh: int, leased: Leased, room: Room) -> Obstacle | None:
    if not room.takes_writes:
        return "disk"
    if not room.pool:
        return "pool"
    if room.used(leased) + fresh > _quota_for(breakpoint, room):
        return "quota" if room.used(leased) + fresh > room.quota else "implicit_share"
    return "pool" if leased.in_model + fresh > room.pool else None


def _most_before(breakpoint: Breakpoint, fresh: int, room: Room) -> Leased:
    counter = "by_tenant_in_model" if room.own_quota is None else "by_tenant"
    return replace(_ANY, in_model=room.pool - fresh, **{counter: _quota_for(breakpoint, room) - fresh})


def _quota_for(breakpoint: Breakpoint, room: Room) -> int:
    return room.quota // 2 if breakpoint.is_implicit else room.quota
