"""Why a prompt was not read from the cache as far as it could have been."""

from collections.abc import Sequence

from saltgate.billing.caching.breakpoints import Breakpoints
from saltgate.billing.caching.classes import TokenRange, reusable_tokens
from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.quotas import CacheCapacity, DeclineReason, WritePlan
from saltgate.billing.caching.schemas import CacheMiss, Coverage
from saltgate.billing.core.clock import from_milliseconds
from saltgate.billing.prices.ttl import ttl_name

_DECLINE_REASONS: dict[DeclineReason, str] = {
    "quota": "it does not fit the tenant's quota of {quota} leased tokens, of which {used} are in use",
    "implicit_share": (
        "implicit writes may fill only half of the tenant's quota of {quota} leased tokens, of which {used} "
        "are in use; a marked breakpoint may fill all of it"
    ),
    "pool": "the model's cache has no room for it",
    "disk": "the cache's disk is full or failing",
    "retirement": "the model retires before the lease would end",
}


def declined(
    prefix: Prefix, breakpoints: Breakpoints, plan: WritePlan, coverage: Coverage, capacity: CacheCapacity
) -> CacheMiss | None:
    if plan.declined_by is None:
        return None
    used = capacity.used(coverage.leased)
    cause = _DECLINE_REASONS[plan.declined_by].format(quota=capacity.quota, used=used)
    offset = breakpoints.valid[len(plan.accepted)].offset
    message = f"The breakpoint at token {offset} was declined: {cause}."
    if room := prefix.snapshot_tokens:
        message += f" On this model a breakpoint's snapshot takes the room of {room} tokens."
    return CacheMiss("declined", message)


def missed(
    prefix: Prefix, breakpoints: Breakpoints, parts: Sequence[TokenRange], coverage: Coverage, at_ms: int
) -> CacheMiss | None:
    if breakpoints.ignored and not breakpoints.valid:
        last = breakpoints.ignored[-1].offset
        is_covered = last and all(part.is_leased for part in parts if part.start < last)
        if not is_covered:
            message = f"The last breakpoint is at token {last}, and a lease needs {breakpoints.least_tokens}."
            return CacheMiss("too_short", message)
    if not prefix.tokens:
        return CacheMiss("too_short", f"The prompt does not fill a block of {prefix.block_size} tokens.")
    reusable = reusable_tokens(parts[-1].stop, prefix.block_size)
    hoped_for = breakpoints.valid[-1].offset if breakpoints.valid else reusable
    first = next((one for one in parts if one.token_class != "cache_read" and one.start < hoped_for), None)
    if first and prefix.snapshot_tokens:
        return _snapshot_cause(first, prefix, coverage, reusable, at_ms)
    return _cause(first, prefix, coverage, at_ms) if first else None


def _snapshot_cause(
    first: TokenRange, prefix: Prefix, coverage: Coverage, reusable: int, at_ms: int
) -> CacheMiss:
    if ahead := [one for one in coverage.snapshots if first.start < one.stop <= reusable and one.expires_ms]:
        last_to_end = max(ahead, key=lambda one: one.expires_ms)
        return _cause(first._replace(found=last_to_end), prefix, coverage, at_ms)
    shared = max((one.stop for one in coverage.segments if one.covers(0, at_ms)), default=0)
    if min(shared, reusable) <= first.start:
        return _cause(first, prefix, coverage, at_ms)
    message = (
        f"The prompt shares {shared} tokens with a leased one, but this model can resume only at an earlier "
        f"request's breakpoint, and could use none past token {first.start}. Mark the end of what is shared."
    )
    return CacheMiss("no_snapshot", message, _differing_message(prefix, coverage) if coverage.forks else None)


def _cause(first: TokenRange, prefix: Prefix, coverage: Coverage, at_ms: int) -> CacheMiss:
    where, lease = f"From token {first.start}", first.found
    if lease.covers(0, at_ms):
        return CacheMiss("shorter_ttl", f"{where} the lease was for only {ttl_name(lease.ttl)}.")
    if lease.expires_ms:
        ended = from_milliseconds(lease.expires_ms).isoformat(timespec="seconds").replace("+00:00", "Z")
        return CacheMiss("expired", f"{where} the lease of {ttl_name(lease.ttl)} expired at {ended}.")
    fork_at = coverage.segments[-1].stop if coverage.segments else 0
    is_unrelated = not (fork_at or first.breakpoint)  # it shares no block, and asked for none
    if not coverage.forks or first.start != fork_at or is_unrelated:
        return CacheMiss("not_cached", f"{where} the prompt had no lease.")
    index = _differing_message(prefix, coverage)
    place = f"in the block at token {first.start}" if index is None else f"at message {index}"
    return CacheMiss("differs", f"The prompt differs from the cached prefix {place}.", index)


def _differing_message(prefix: Prefix, coverage: Coverage) -> int | None:
    return min(coverage.known_messages, prefix.message_count - 1) if prefix.message_count else None
