"""How tensor parallelism divides heads and columns among ranks. It imports no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from saltgate.engine.formats.sizes import LEAST_GROUP


class Channels(NamedTuple):
    """One rank's `own` channels, out of the `total`."""

    own: range
    total: int


@dataclass(frozen=True)
class Shard:
    """One `rank` of `size`."""

    rank: int = 0
    size: int = 1

    @property
    def suffix(self) -> str:
        """Sets this rank's matrices apart in the store of quantized weights."""
        return f".rank{self.rank}of{self.size}"

    def head_count(self, heads: int) -> int:
        return max(1, heads // self.size)

    def heads(self, count: int, head_size: int = 1) -> Channels:
        """The channels of this rank's heads. With fewer heads than ranks, neighbours have the same one."""
        first = self.rank * count // self.size
        stop = first + self.head_count(count)
        return Channels(range(first * head_size, stop * head_size), count * head_size)

    def inner(self, width: int) -> Channels:
        """This rank's inner columns of an MLP. They come in runs, so that no group of weights is split."""
        run = LEAST_GROUP if width >= LEAST_GROUP * self.size else 1
        start, stop = (-(-width // run) * rank // self.size * run for rank in (self.rank, self.rank + 1))
        return Channels(range(start, min(stop, width)), width)
