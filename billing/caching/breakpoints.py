"""Turns a request's cache markers into the breakpoints that it is priced by."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.ttl import ttl_seconds

MAX_MARKERS = 4


class Marker(NamedTuple):
    """A cache marker after `offset` tokens and `messages` messages. `param` is the field that held it."""

    offset: int
    messages: int
    ttl: str
    param: str
    is_implicit: bool


class Breakpoint(NamedTuple):
    """The end of a prefix to lease, rounded down to a block. `ttl` is as the price spells it."""

    offset: int
    messages: int
    ttl: str
    seconds: int
    is_implicit: bool


class BreakpointLimits(NamedTuple):
    """How far in a prompt a breakpoint of each kind may stand, if the model resumes only from snapshots."""

    marked: int
    implicit: int


@dataclass(frozen=True)
class Breakpoints:
    """A prompt's breakpoints. The `ignored` ones fell short of `least_tokens`."""

    valid: list[Breakpoint]
    ignored: list[Breakpoint]
    least_tokens: int


def breakpoints_of(
    markers: Sequence[Marker],
    implicit_at: tuple[int, int] | None,
    price: Price,
    block_size: int,
    deepest: BreakpointLimits | None = None,
) -> Breakpoints:
    """Check the markers against the price, add the implicit breakpoint, and round all down to blocks.

    `implicit_at` is the prompt's length in tokens and messages, if it may have an implicit breakpoint.
    """
    lengths = [seconds_on_sale(marker.ttl, marker.param, price) for marker in markers]
    for (earlier, before), (later, after) in pairwise(zip(markers, lengths, strict=True)):
        if after > before:
            message = f"Longer TTLs must come first, but '{later.param}' has {later.ttl} after {earlier.ttl}."
            raise InvalidInputError(message, param=later.param)
    wanted = [
        (one.offset, one.messages, length, one.is_implicit)
        for one, length in zip(markers, lengths, strict=True)
    ]
    if implicit_at and price.implicit_ttl and len(markers) < MAX_MARKERS:
        wanted.append((*implicit_at, min([ttl_seconds(price.implicit_ttl, "implicit_ttl"), *lengths]), True))

    names, least = price.per_million.ttls(), max(1, -(-price.min_cache_tokens // block_size)) * block_size
    rounded = [
        Breakpoint(offset - offset % block_size, messages, names[seconds], seconds, is_implicit)
        for offset, messages, seconds, is_implicit in wanted
    ]
    if deepest:
        rounded = _no_deeper(rounded, deepest)
    valid = [one for one in rounded if one.offset >= least]
    return Breakpoints(valid, [one for one in rounded if one.offset < least], least)


def _no_deeper(breakpoints: list[Breakpoint], deepest: BreakpointLimits) -> list[Breakpoint]:
    moved: list[Breakpoint] = []
    for one in breakpoints:
        offset = min(one.offset, deepest.implicit if one.is_implicit else deepest.marked)
        if not (one.is_implicit and moved and offset < moved[-1].offset):
            moved.append(one._replace(offset=offset))
    return moved


def seconds_on_sale(ttl: str, param: str, price: Price) -> int:
    on_sale = price.per_million.ttls()
    try:
        seconds = ttl_seconds(ttl, param)
    except InvalidInputError:
        seconds = 0
    if seconds not in on_sale:
        listed = ", ".join(on_sale.values()) or "none"
        message = f"'{param}' asks for the TTL {ttl[:50]!r}, which is not on sale. TTLs on sale: {listed}."
        raise InvalidInputError(message, param=param)
    return seconds
