"""What a model needs of one memory or disk, beside what is free there."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

RAM = "RAM"


@dataclass(frozen=True)
class Need:
    """Bytes in one `place`, by what they are for. The `reserve` must be free too, but is not taken."""

    kind: Literal["device", "pinned", "disk"]
    place: str
    parts: dict[str, int]
    free: int
    reserve: int = 0
    limit: str = ""  # the settings that keep some of what is free from it
    optional: int = 0  # of the `parts`: bytes that a start may do without

    @property
    def total(self) -> int:
        return sum(self.parts.values()) + self.reserve

    @property
    def is_shared(self) -> bool:
        """Whether a host's models all draw on it. Of a GPU, each has a share of its own."""
        return self.kind == "disk" or self.place == RAM

    @property
    def missing(self) -> int:
        return max(0, self.total - self.free)

    @property
    def prevents_start(self) -> bool:
        return self.missing > self.optional

    def __str__(self) -> str:
        parts = [f"{_size(size)} for {name}" for name, size in self.parts.items() if size]
        listed = ", ".join(parts + [f"{_size(self.reserve)} that the cache leaves free"] * bool(self.reserve))
        within = f" within its {self.limit}" if self.limit else ""
        verdict = f", so {_size(self.missing)} is missing" if self.missing else ""
        return (
            f"{_size(self.total)} of {self.place} ({listed}) and {_size(self.free)} is free{within}{verdict}"
        )


def described(needs: Iterable[Need]) -> str:
    return "it needs " + ", and it needs ".join(map(str, needs))


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count and max(0.1, count / unit):,.1f} {name}"
