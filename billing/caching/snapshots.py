"""Leases on a model with recurrent state, which resumes a prompt only from a snapshot.

A lease there is on one snapshot and all the blocks before it, so no part of it can end before another.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from saltgate.billing.caching.breakpoints import MAX_MARKERS, Breakpoint, Breakpoints
from saltgate.billing.caching.classes import TokenRange, expiry, renewed
from saltgate.billing.caching.schemas import Coverage, LeaseSegment, LeaseSpan


def with_branch(breakpoints: Breakpoints, coverage: Coverage, at_ms: int) -> Breakpoints:
    """Add a second implicit breakpoint where the prompt forks from a leased one, if that gains enough.

    Otherwise prompts that share an unmarked system text would each pay to write it, and none could read it.
    """
    if not 0 < len(breakpoints.valid) < MAX_MARKERS:
        return breakpoints
    *marked, last = breakpoints.valid
    shared, resumable = (
        max((one.stop for one in leases if one.covers(0, at_ms)), default=0)
        for leases in (coverage.segments, coverage.snapshots)
    )
    earlier = max([resumable, *(one.offset for one in marked)])
    if not (last.is_implicit and earlier + breakpoints.least_tokens <= shared < last.offset):
        return breakpoints
    branch = last._replace(offset=shared, messages=coverage.known_messages)
    return replace(breakpoints, valid=[*marked, branch, last])


def covering(
    snapshots: Sequence[LeaseSegment], breakpoints: Sequence[Breakpoint], reusable: int, at_ms: int
) -> list[LeaseSegment]:
    """Turn snapshots into segments for `classify`: each token gets the longest lease that can serve it."""
    live = [one for one in snapshots if one.stop <= reusable and one.covers(0, at_ms)]
    for breakpoint in breakpoints:
        ahead = [one for one in live if one.stop >= breakpoint.offset]
        if not any(one.stop == breakpoint.offset or one.ttl >= breakpoint.seconds for one in ahead):
            # To make its snapshot the engine starts before it, and computes all the rest.
            live = [one for one in live if one.stop < breakpoint.offset]
            break
    segments: list[LeaseSegment] = []
    for snapshot in reversed(live):
        if not segments or snapshot.ttl > segments[-1].ttl:
            segments.append(snapshot)
    return segments[::-1]


def renewals_of(
    parts: Sequence[TokenRange],
    snapshots: Iterable[LeaseSegment],
    offsets: set[int],
    at_ms: int,
    on_sale: Container[int],
) -> list[LeaseSpan]:
    """Renew the snapshots that are read from, and those at the breakpoints' `offsets`.

    If all on the way were renewed, a conversation would hold one for each of its turns until it ended.
    """
    used = offsets | {part.found.stop for part in parts if part.is_leased}
    return [
        LeaseSpan(one.stop, one.stop, one.ttl, renewed(one, at_ms, on_sale))
        for one in snapshots
        if one.stop in used and one.covers(0, at_ms)
    ]


def purchases_of(parts: Iterable[TokenRange], at_ms: int) -> list[LeaseSpan]:
    """The snapshot leases to buy: one at each breakpoint that has a write."""
    return [
        LeaseSpan(one.stop, one.stop, one.breakpoint.seconds, expiry(at_ms, one.breakpoint.seconds))
        for one in parts
        if one.breakpoint and not one.is_leased and one.stop == one.breakpoint.offset
    ]
