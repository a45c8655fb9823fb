"""What the steps find."""

from typing import NamedTuple

OURS = "Saltgate"


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"{self.name}: {self.error:.4g}, {'ok' if self.passes else f'OVER {self.limit}'}"


class Speed(NamedTuple):
    """Tokens a second, and for our engine the `share` that they take of the device's measured `limit`."""

    model: str
    workload: str
    engine: str
    rate: float
    share: float = 0
    limit: str = ""

    @property
    def figures(self) -> str:
        return f"{self.rate:,.0f}" + (f" ({self.share:.0%} of {self.limit})" if self.limit else "")

    def __str__(self) -> str:
        return f"{self.workload}: {self.figures}"


class Failure(NamedTuple):
    cause: str

    def __str__(self) -> str:
        return f"FAILED: {self.cause}"


class Unfinished(NamedTuple):
    """A step that had no time to start, or to end."""

    seconds: float

    def __str__(self) -> str:
        return f"UNFINISHED after {self.seconds:.0f} s; choose it with --only, or raise --minutes"


Result = Check | Speed | Failure | Unfinished | str


def is_fault(result: Result) -> bool:
    return isinstance(result, Failure) or (isinstance(result, Check) and not result.passes)


def side_by_side(speeds: list[Speed]) -> str:
    """A Markdown table of tokens a second, with a column for each engine."""
    engines = list(dict.fromkeys([OURS, *(one.engine for one in speeds)]))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for one in speeds:
        rows.setdefault((one.model, one.workload), {})[one.engine] = one.figures
    lines = [["Model", "Tokens a second", *engines], ["---"] * (2 + len(engines))]
    lines += [[*names, *(cells.get(engine, "") for engine in engines)] for names, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
