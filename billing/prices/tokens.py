from msgspec import Struct


class Tokens(Struct, frozen=True):
    """Tokens by class. Each prompt token is in one of `uncached`, `cache_read` and `cache_write` (by TTL)."""

    uncached: int = 0
    cache_read: int = 0
    cache_write: dict[str, int] = {}
    output: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        writes = dict(self.cache_write)
        for ttl, written in other.cache_write.items():
            writes[ttl] = writes.get(ttl, 0) + written
        uncached, read = self.uncached + other.uncached, self.cache_read + other.cache_read
        return Tokens(uncached, read, writes, self.output + other.output)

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
