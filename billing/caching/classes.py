"""Which class each token of a prompt is billed in, and the leases that follow from that."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from billing.caching.breakpoints import Breakpoint
from billing.caching.schemas import Span, Stretch
from billing.tokens import Count, TokenClass, Tokens

_LATEST_MS = 7_000_000_000_000  # in 2191, which calendars and file systems can still hold


class Part(NamedTuple):
    """Tokens of one class, with the breakpoint that they belong to and the lease that they had."""

    start: int
    stop: int
    token_class: TokenClass
    breakpoint: Breakpoint | None
    found: Stretch
    is_leased: bool

    @property
    def size(self) -> int:
        return self.stop - self.start


def classify(
    length: int, breakpoints: Sequence[Breakpoint], stretches: Sequence[Stretch], at_ms: int, reused: int = 0
) -> list[Part]:
    """The first `length` tokens of a prompt that was admitted at `at_ms`. The engine has `reused` some."""
    cuts = {length, reused, *(one.offset for one in breakpoints), *(one.stop for one in stretches)}
    remaining = iter((*stretches, Stretch(length)))
    parts: list[Part] = []
    start, found = 0, Stretch(0)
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
        parts.append(Part(start, stop, token_class, owner, found, is_leased))
        start = stop
    return parts


def reusable_tokens(length: int, block_size: int) -> int:
    """The block with a prompt's last token is always computed."""
    return (length - 1) // block_size * block_size


def tokens_of(parts: Iterable[Part]) -> Tokens:
    return Tokens.total(
        Count(one.token_class, one.breakpoint.ttl if one.breakpoint else "", one.size) for one in parts
    )


def reads_of(parts: Iterable[Part], at_ms: int, on_sale: Container[int]) -> list[Span]:
    """The leases that are read, as that leaves them."""
    return joined(
        Span(one.start, one.stop, one.found.ttl, renewed(one.found, at_ms, on_sale))
        for one in parts
        if one.is_leased
    )


def writes_of(parts: Iterable[Part], at_ms: int) -> list[Span]:
    return joined(
        Span(one.start, one.stop, one.breakpoint.seconds, expiry(at_ms, one.breakpoint.seconds))
        for one in parts
        if one.breakpoint and not one.is_leased
    )


def joined(spans: Iterable[Span]) -> list[Span]:
    """In order, with neighbours that end together made one."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda one: one.start):
        if result and replace(result[-1], start=result[-1].stop, stop=span.stop) == span:
            span = replace(span, start=result.pop().start)
        result.append(span)
    return result


def renewed(lease: Stretch, at_ms: int, on_sale: Container[int]) -> int:
    """When it ends after a read. A TTL that is no longer sold runs out."""
    return max(lease.expires_ms, expiry(at_ms, lease.ttl)) if lease.ttl in on_sale else lease.expires_ms


def expiry(at_ms: int, ttl: int) -> int:
    return min(at_ms + ttl * 1000, _LATEST_MS)
