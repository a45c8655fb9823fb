"""Which class each token of a prompt is billed in, and the leases that follow from that."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from saltgate.billing.caching.breakpoints import Breakpoint
from saltgate.billing.caching.schemas import LeaseSegment, LeaseSpan
from saltgate.billing.prices.meters import TokenClass
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage

_LATEST_MS = 7_000_000_000_000  # in 2191, which calendars and file systems can still hold


class TokenRange(NamedTuple):
    """Tokens of one class, with the breakpoint that they belong to and the lease that was `found` on them."""

    start: int
    stop: int
    token_class: TokenClass
    breakpoint: Breakpoint | None
    found: LeaseSegment
    is_leased: bool

    @property
    def size(self) -> int:
        return self.stop - self.start


def classify(
    length: int,
    breakpoints: Sequence[Breakpoint],
    segments: Sequence[LeaseSegment],
    at_ms: int,
    reused: int = 0,
) -> list[TokenRange]:
    """Give a class to each of the first `length` tokens of a prompt that was admitted at `at_ms`.

    `segments` are the leases on the prompt, and `reused` is how many tokens the engine had cached.
    """
    cuts = {length, reused, *(one.offset for one in breakpoints), *(one.stop for one in segments)}
    remaining = iter((*segments, LeaseSegment(length)))
    parts: list[TokenRange] = []
    start, found = 0, LeaseSegment(0)
    for stop in sorted(cut for cut in cuts if 0 < cut <= length):
        if found.stop < stop:
            found = next(remaining)
        owner = next((one for one in breakpoints if one.offset >= stop), None)
        is_leased = found.covers(owner.seconds if owner else 0, at_ms)
        token_class: TokenClass
        if is_leased:
            token_class = "cache_read"
        elif owner:
            token_class = "cache_write"
        else:
            token_class = "cache_read" if stop <= reused else "uncached"
        parts.append(TokenRange(start, stop, token_class, owner, found, is_leased))
        start = stop
    return parts


def reusable_tokens(length: int, block_size: int) -> int:
    """How much of a prompt can come from the cache: the block with its last token is always computed."""
    return (length - 1) // block_size * block_size


def tokens_of(parts: Iterable[TokenRange]) -> Tokens:
    usage = Usage()
    for one in parts:
        usage[one.token_class, one.breakpoint.ttl if one.breakpoint and not one.is_leased else ""] += one.size
    return usage.tokens


def reads_of(parts: Iterable[TokenRange], at_ms: int, on_sale: Container[int]) -> list[LeaseSpan]:
    """The leases that the prompt reads, as they are after their renewal."""
    return joined(
        LeaseSpan(one.start, one.stop, one.found.ttl, renewed(one.found, at_ms, on_sale))
        for one in parts
        if one.is_leased
    )


def writes_of(parts: Iterable[TokenRange], at_ms: int) -> list[LeaseSpan]:
    return joined(
        LeaseSpan(one.start, one.stop, one.breakpoint.seconds, expiry(at_ms, one.breakpoint.seconds))
        for one in parts
        if one.breakpoint and not one.is_leased
    )


def joined(spans: Iterable[LeaseSpan]) -> list[LeaseSpan]:
    """Sort the spans, and merge neighbours that have the same TTL and expiry."""
    result: list[LeaseSpan] = []
    for span in sorted(spans, key=lambda one: one.start):
        if result and replace(result[-1], start=result[-1].stop, stop=span.stop) == span:
            span = replace(span, start=result.pop().start)
        result.append(span)
    return result


def renewed(lease: LeaseSegment, at_ms: int, on_sale: Container[int]) -> int:
    """When the lease expires after a read at `at_ms`. One whose TTL is no longer sold is not extended."""
    return max(lease.expires_ms, expiry(at_ms, lease.ttl)) if lease.ttl in on_sale else lease.expires_ms


def expiry(at_ms: int, ttl: int) -> int:
    return min(at_ms + ttl * 1000, _LATEST_MS)
