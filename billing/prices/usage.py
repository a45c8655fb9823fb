from collections.abc import Iterable
from typing import Self

from msgspec import UNSET, UnsetType

from saltgate.billing.prices.meters import TOKEN_CLASSES, MeterKey
from saltgate.billing.prices.tokens import Tokens

Units = dict[str, int] | UnsetType
"""Quantities by meter, of those that are no token class. With none, JSON leaves the field out."""


class Usage(dict[MeterKey, int]):
    """Quantities by meter and TTL. The API and stored records show it in two parts, `tokens` and `units`."""

    @classmethod
    def of(cls, tokens: Tokens, units: Units = UNSET) -> Self:
        usage = cls({("uncached", ""): tokens.uncached, ("cache_read", ""): tokens.cache_read})
        for ttl, written in tokens.cache_write.items():
            usage["cache_write", ttl] = written
        usage["output", ""] = tokens.output
        if units:
            usage.update(((meter, ""), quantity) for meter, quantity in units.items())
        return usage

    @classmethod
    def total(cls, quantities: Iterable[tuple[MeterKey, int]]) -> Self:
        usage = cls()
        for key, quantity in quantities:
            usage[key] += quantity
        return usage

    def __missing__(self, _key: MeterKey) -> int:
        return 0

    @property
    def tokens(self) -> Tokens:
        writes = {ttl: quantity for (meter, ttl), quantity in self.items() if meter == "cache_write"}
        return Tokens(self["uncached", ""], self["cache_read", ""], writes, self["output", ""])

    @property
    def units(self) -> Units:
        return {meter: self[meter, ttl] for meter, ttl in self if meter not in TOKEN_CLASSES} or UNSET
