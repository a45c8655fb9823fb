"""What the manual says that tenants are charged, in plain fractions. It uses none of Saltgate's code."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from zoneinfo import ZoneInfo

PLACES = {"USD": 2, "JPY": 0, "KWD": 3}
NEVER = datetime(9000, 1, 1, tzinfo=UTC)
SIGNS = {
    "billed": 1,
    "voided": -1,
    "paid": -1,
    "reversed": 1,
    "refunded": 1,
    "credited": -1,
    "written_off": -1,
}


def quarter_of(moment):
    return moment.replace(minute=moment.minute // 15 * 15, second=0, microsecond=0)


def name_of(month):
    return f"{month // 12}-{month % 12 + 1:02}"


class Months:
    """Months are numbered from the year 0. A new time zone ends the months after the one in progress."""

    def __init__(self, zone):
        self.zones = {0: zone}

    def end(self, month):
        zone = self.zones[max(first for first in self.zones if first <= month)]
        return datetime((month + 1) // 12, (month + 1) % 12 + 1, 1, tzinfo=ZoneInfo(zone)).astimezone(UTC)

    def of(self, moment):
        near = moment.year * 12 + moment.month
        return next(month for month in range(near - 2, near + 1) if moment < self.end(month))

    def move(self, zone, now):
        self.zones[self.of(now) + 1] = zone

    def share(self, month, start, end):
        first, last = self.end(month - 1), self.end(month)
        return Fraction(max(min(end, last) - max(start, first), timedelta()) // timedelta.resolution) / (
            (last - first) // timedelta.resolution
        )


@dataclass
class Dated:
    """A price, discount, subscription or fixed charge."""

    id: str
    terms: object
    start: datetime
    end: datetime = NEVER


def in_force(timeline, moment):
    """The latest to have started. Once that ends, no earlier one comes back."""
    started = [one for one in timeline if one.start <= moment]
    return started[-1].terms if started and moment < started[-1].end else None


@dataclass
class Account:
    """A tenant's terms, what it used, and `entries`: the time, figure and amount of all that was entered."""

    currency: str
    list_prices: list
    prices: list = field(default_factory=list)
    discounts: list = field(default_factory=list)
    subscriptions: list = field(default_factory=list)
    charges: list = field(default_factory=list)
    commitments: dict = field(default_factory=dict)
    usage: list = field(default_factory=list)
    entries: list = field(default_factory=list)

    @property
    def unit(self):
        return Fraction(1, 10 ** PLACES[self.currency])

    def rounded(self, amount):
        return math.floor(abs(amount) / self.unit + Fraction(1, 2)) * self.unit * (1 if amount > 0 else -1)

    def use(self, tokens, admitted_at, now):
        """Enter a request, and return its cost."""
        rates, share = in_force(self.prices, admitted_at), 1
        if rates is None:
            rates = in_force(self.list_prices, admitted_at)
            share -= Fraction(in_force(self.discounts, admitted_at) or 0, 100)
        cost = sum(Fraction(rates[name]) * count for name, count in tokens.items()) * share / 10**6
        self.usage.append((admitted_at, cost))
        self.enter(now, usage=cost, uninvoiced_usage=cost)
        return cost

    def enter(self, at, **amounts):
        self.entries += [(at, figure, amount) for figure, amount in amounts.items()]

    def between(self, start, end):
        """The sum of each figure, with what they add to the balance."""
        sums = Counter()
        for at, figure, amount in self.entries:
            if (start or at) <= at < end:
                sums.update({figure: amount, "balance": SIGNS.get(figure, 0) * amount})
        return sums

    def used(self, start, end):
        return sum(cost for at, cost in self.usage if start <= at < end)

    def lines(self, months, first, last):
        """What invoices bill by kind from month `first` to `last`, with no promotion or rounding of usage."""
        by_month = {month: self._lines_in(months, month) for month in range(first, last + 1)}
        lines = Counter()
        for some in by_month.values():
            lines.update(some)
        for amount, term in self.commitments.values():
            if term[-1] <= last:
                kinds = "usage", "included_credit", "discount", "minimum"
                drawn = sum(by_month[month][kind] for month in term if month >= first for kind in kinds)
                lines["commitment"] += max(amount - drawn, 0)
        return lines

    def _lines_in(self, months, month):
        start, end = months.end(month - 1), months.end(month)
        lines = Counter(usage=self.used(start, end))
        for one in self.subscriptions:
            used = self.used(max(start, one.start), min(end, one.end))
            lines.update(self._plan_lines(one.terms, months.share(month, one.start, one.end), used))
        for one in self.charges:
            kind, amount = one.terms
            share = (
                months.share(month, one.start, one.end) if kind == "recurring" else start <= one.start < end
            )
            lines[kind] += self.rounded(amount * share)
        return lines

    def _plan_lines(self, plan, share, used):
        def prorated(amount):
            return self.rounded(Fraction(amount) * share)

        fee, allowance, minimum = (
            prorated(plan.get(name, 0)) for name in ("monthly_fee", "included_credit", "minimum_spend")
        )
        bands = [(0, Fraction(plan.get("discount_percent", 0)))]
        bands += [(prorated(one["from_usage"]), Fraction(one["percent"])) for one in plan["discount_bands"]]
        rest = max(used - allowance, 0)
        if plan["discount_mode"] == "volume":
            off = rest * [percent for start, percent in bands if start <= self.rounded(rest)][-1]
        else:
            steps = zip(bands, [(0, 0), *bands], strict=False)
            off = sum(max(rest - start, 0) * (percent - before) for (start, percent), (_, before) in steps)
        discount = self.rounded(off / 100)
        short = max(minimum - (fee + rest - discount), 0)
        return {"fee": fee, "included_credit": rest - used, "discount": -discount, "minimum": short}
