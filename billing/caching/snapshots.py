"""Leases on a model with running state, which resumes a prompt only from a snapshot.

A lease there is on one snapshot and all the blocks before it, so no part of it can end before another.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from billing.caching.breakpoints import MAX_MARKERS, Breakpoint, Breakpoints
from billing.caching.classes import Part, expiry, renewed
from billing.caching.schemas import Coverage, Span, Stretch


def with_branch(breakpoints: Breakpoints, coverage: Coverage, at_ms: int) -> Breakpoints:
    """An implicit breakpoint gets a twin where the prompt leaves a leased one, if that would gain enough.

    Or prompts that share an unmarked system text would each pay to write it, and none could read it.
    """
    if not 0 < len(breakpoints.valid) < MAX_MARKERS:
        return breakpoints
    *marked, last = breakpoints.valid
    shared, resumable = (
        max((one.stop for one in leases if one.covers(0, at_ms)), default=0)
        for leases in (coverage.stretches, coverage.snapshots)
    )
    earlier = max([resumable, *(one.offset for one in marked)])
    if not (last.is_implicit and earlier + breakpoints.least_tokens <= shared < last.offset):
        return breakpoints
    branch = last._replace(offset=shared, messages=coverage.known_messages)
    return replace(breakpoints, valid=[*marked, branch, last])


def covering(
    snapshots: Sequence[Stretch], breakpoints: Sequence[Breakpoint], reusable: int, at_ms: int
) -> list[Stretch]:
    """For `classify`: each token with the longest lease that the engine can serve it from, at its deepest."""
    live = [one for one in snapshots if one.stop <= reusable and one.covers(0, at_ms)]
    for breakpoint in breakpoints:
        ahead = [one for one in live if one.stop >= breakpoint.offset]
        if not any(one.stop == breakpoint.offset or one.ttl >= breakpoint.seconds for one in ahead):
            # To make its snapshot the engine starts before it, and computes all the rest.
            live = [one for one in live if one.stop < breakpoint.offset]
            break
    stretches: list[Stretch] = []
    for snapshot in reversed(live):
        if not stretches or snapshot.ttl > stretches[-1].ttl:
            stretches.append(snapshot)
    return stretches[::-1]


def renewals_of(
    parts: Sequence[Part],
    snapshots: Iterable[Stretch],
    offsets: set[int],
    at_ms: int,
    on_sale: Container[int],
) -> list[Span]:
    """Those that are read from, and those at the breakpoints' `offsets`.

    If all on the way were renewed, a conversation would hold one for each of its turns until it ended.
    """
    used = offsets | {part.found.stop for part in parts if part.is_leased}
    return [
        Span(one.stop, one.stop, one.ttl, renewed(one, at_ms, on_sale))
        for one in snapshots
        if one.stop in used and one.covers(0, at_ms)
    ]


def purchases_of(parts: Iterable[Part], at_ms: int) -> list[Span]:
    """One at each breakpoint that has a write."""
    return [
        Span(one.stop, one.stop, one.breakpoint.seconds, expiry(at_ms, one.breakpoint.seconds))
        for one in parts
        if one.breakpoint and not one.is_leased and one.stop == one.breakpoint.offset
    ]
