"""Charts as data. `charts.js` draws them, and the same figures are a table for those who cannot see them."""

from bisect import bisect_right
from calendar import monthrange
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import cycle
from typing import Any, Literal, TypeVar

from saltgate.admin_ui.formats import NOTHING, count_text, meter_name, money_text, symbol
from saltgate.billing.core.amounts import Amount
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import bucket_start, bucket_starts
from saltgate.billing.metering.schemas import UsageRow
from saltgate.billing.prices.meters import TOKEN_CLASSES
from saltgate.billing.prices.usage import Usage

T = TypeVar("T")
K = TypeVar("K")

_TICKS = {"15m": "%-d %b, %H:%M", "hour": "%-d %b, %H:%M", "day": "%-d %b", "month": "%b %Y"}
# With the zone, because an hour comes twice when clocks go back.
_LABELS = {"15m": "%-d %b, %H:%M %Z", "hour": "%-d %b, %H:%M %Z", "day": "%-d %b %Y", "month": "%B %Y"}
_COLOURS = 8
_CLASS_COLOURS = {meter_name(one): index for index, one in enumerate(TOKEN_CLASSES)}


@dataclass
class Chart:
    """One chart. `series` are by name, each with values by their bucket's start. `unit` is for the axis."""

    title: str
    query: UsageQuery
    kind: Literal["bars", "lines"] = "bars"
    text: Callable[[Any], str] = count_text
    unit: Literal["count", "share", "ms", "money"] = "count"
    symbol: str = ""
    series: dict[str, dict[datetime, Any]] = field(default_factory=dict)
    fixed_colours: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._starts = bucket_starts(*self.query.span, self.query)

    def add(self, name: str, start: datetime, value: Any) -> None:
        values, start = self.series.setdefault(name, {}), start.astimezone(UTC)
        values[start] = values[start] + value if start in values else value

    @property
    def is_empty(self) -> bool:
        return not any(self.series.values())

    @property
    def colours(self) -> dict[str, int]:
        """Indices into the palette. A token class has the same one in every chart."""
        fixed = _CLASS_COLOURS | self.fixed_colours
        free = cycle(one for one in range(_COLOURS) if one not in map(fixed.get, self.series))
        return {name: fixed[name] if name in fixed else next(free) for name in self.series}

    @property
    def rows(self) -> list[tuple[str, list[str]]]:
        return [
            (
                self._name(start, _LABELS),
                [self.text(values[start]) if start in values else NOTHING for values in self.series.values()],
            )
            for start in self._starts
        ]

    @property
    def drawing(self) -> dict[str, Any]:
        """What `charts.js` draws. Its floats only place the marks: readable figures come from the table."""
        return {
            "kind": self.kind,
            "unit": self.unit,
            "symbol": self.symbol,
            "colours": list(self.colours.values()),
            "ticks": [self._name(start, _TICKS) for start in self._starts],
            "y": [[_height(values.get(start)) for start in self._starts] for values in self.series.values()],
        }

    def row_at(self, moment: datetime) -> int | None:
        """The index of the row that `moment` is in."""
        start, end = self.query.span
        return bisect_right(self._starts, moment) - 1 if start <= moment < end else None

    def _name(self, bucket: datetime, patterns: dict[str, str]) -> str:
        """A bucket's name, which says so if the range has only a part of it."""
        (start, end), zone = self.query.span, self.query.timezone
        name = format(bucket.astimezone(zone), patterns[self.query.bucket])
        is_cut_short = bucket == bucket_start(end, self.query)
        if bucket >= start and not is_cut_short:
            return name
        if self.query.bucket != "month":
            return f"Part of {name}"
        first = max(bucket, start).astimezone(zone)
        last = (end - timedelta.resolution).astimezone(zone).day
        last = last if is_cut_short else monthrange(first.year, first.month)[1]
        return f"{first.day}\N{EN DASH}{last} {name}" if first.day < last else f"{last} {name}"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def currencies_of(rows: Iterable[UsageRow]) -> list[str]:
    """The rows' currencies, the most used first."""
    return [name for name, _ in Counter(row.currency for row in rows).most_common()]


def tokens_by_class(rows: Iterable[UsageRow], query: UsageQuery) -> Chart:
    chart = Chart("Tokens by class", query, series={meter_name(one): {} for one in TOKEN_CLASSES})
    for row in rows:
        for (token_class, _), count in Usage.of(row.tokens).items():
            chart.add(meter_name(token_class), row.start, count)
    return chart


def money_chart(title: str, query: UsageQuery, currency: str) -> Chart:
    return Chart(title, query, "bars", partial(money_text, currency=currency), "money", symbol(currency))


def with_top_series(
    chart: Chart, points: Iterable[tuple[str, datetime, Any]], *, overlap: bool = False
) -> Chart:
    """Add the largest series to a chart, and the rest as one, since few colours can be told apart.

    Series that `overlap` have no sum. So they are lines and not stacked bars, and the rest are left out.
    """
    by_name = grouped(points, lambda point: point[0])
    sizes = {name: sum(_height(value) or 0 for *_, value in own) for name, own in by_name.items()}
    ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)
    own = ranked if len(ranked) <= _COLOURS else ranked[: _COLOURS - 1]
    if overlap and len(ranked) > 1:
        chart.kind, chart.title = "lines", chart.title + f", the largest {len(own)}" * (own != ranked)
    for name in own if overlap else ranked:
        for _, start, value in by_name[name]:
            chart.add(name if name in own else f"{len(ranked) - len(own)} others", start, value)
    return chart


def _height(value: Amount | float | None) -> float | None:
    return float(value.decimal) if isinstance(value, Amount) else value
