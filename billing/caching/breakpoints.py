"""From what a request marks to the breakpoints that it is priced by."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from billing.errors import InvalidInputError
from billing.prices.schemas import Price
from billing.prices.ttl import ttl_seconds

MAX_MARKERS = 4


class Marker(NamedTuple):
    """It follows `offset` tokens, in `messages` messages. `param` is the field that it came from."""

    offset: int
    messages: int
    ttl: str
    param: str
    is_implicit: bool


class Breakpoint(NamedTuple):
    """`ttl` is as the price spells it."""

    offset: int
    messages: int
    ttl: str
    seconds: int
    is_implicit: bool


class Deepest(NamedTuple):
    """How far in a prompt a breakpoint of each kind may stand, if the model resumes only from snapshots."""

    marked: int
    implicit: int


@dataclass(frozen=True)
class Breakpoints:
    """The `ignored` ones fell short of `least_tokens`."""

    valid: list[Breakpoint]
    ignored: list[Breakpoint]
    least_tokens: int


def breakpoints_of(
    markers: Sequence[Marker],
    implicit_at: tuple[int, int] | None,
    price: Price,
    block_size: int,
    deepest: Deepest | None = None,
) -> Breakpoints:
    """`implicit_at` is the prompt's length in tokens and messages, if it may have an implicit breakpoint."""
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
    return Breakpoints(
        [one for one in rounded if one.offset >= least], [one for one in rounded if one.offset < least], least
    )


def _no_deeper(breakpoints: list[Breakpoint], deepest: Deepest) -> list[Breakpoint]:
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
