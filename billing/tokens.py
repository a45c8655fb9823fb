"""Token counts by the class that they are billed in."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, Self

from msgspec import Struct

TokenClass = Literal["uncached", "cache_read", "cache_write", "output"]

_NAMES = {"uncached": "input", "cache_read": "cache read", "cache_write": "cache write", "output": "output"}


def describe_class(token_class: TokenClass, ttl: str) -> str:
    return f"{_NAMES[token_class]} {ttl}".strip()


def describe_tokens(model: str, tier: str, token_class: TokenClass, ttl: str) -> str:
    """As a bill names them."""
    return ", ".join([model, describe_class(token_class, ttl), *([] if tier == "default" else [tier])])


class Count(NamedTuple):
    token_class: TokenClass
    ttl: str  # empty, except for writes
    tokens: int


class Tokens(Struct, frozen=True):
    """Each prompt token is in exactly one of `uncached`, `cache_read` and `cache_write`, which is by TTL."""

    uncached: int = 0
    cache_read: int = 0
    cache_write: dict[str, int] = {}
    output: int = 0

    @classmethod
    def total(cls, counts: Iterable[Count]) -> Self:
        sums = {"uncached": 0, "cache_read": 0, "output": 0}
        writes: dict[str, int] = {}
        for token_class, ttl, tokens in counts:
            if token_class == "cache_write":
                writes[ttl] = writes.get(ttl, 0) + tokens
            else:
                sums[token_class] += tokens
        return cls(sums["uncached"], sums["cache_read"], writes, sums["output"])

    @property
    def prompt(self) -> int:
        return self.uncached + self.cache_read + sum(self.cache_write.values())

    @property
    def count(self) -> int:
        return self.prompt + self.output

    @property
    def hit_rate(self) -> float:
        """The share of the prompt that was read from the cache."""
        return self.cache_read / (self.prompt or 1)

    @property
    def rate_limited(self) -> int:
        """What counts against a limit of tokens a minute: all but cache reads."""
        return self.prompt - self.cache_read + self.output

    @property
    def unwritten(self) -> int:
        """What a reservation covers: all but cache writes."""
        return self.uncached + self.cache_read + self.output

    def counts(self) -> Iterator[Count]:
        yield Count("uncached", "", self.uncached)
        yield Count("cache_read", "", self.cache_read)
        yield from (Count("cache_write", ttl, tokens) for ttl, tokens in self.cache_write.items())
        yield Count("output", "", self.output)
