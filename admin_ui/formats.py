"""Figures as text. A rounded one is a <data> element, with the exact figure as its value and tooltip."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

import jinja2
from babel.numbers import get_currency_symbol
from markupsafe import Markup

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import decimal_places, rounded, rounded_to
from saltgate.billing.prices.meters import label_of
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.ttl import ttl_name

NOTHING = "\N{EN DASH}"

_SMALL_DIGITS = 2
_FINE_PLACES = 6
_SCALES = (10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k")


def symbol(currency: str) -> str:
    sign = get_currency_symbol(currency, "en_US")
    return f"{sign}\N{NO-BREAK SPACE}" if sign[-1].isalpha() else sign


def exact_text(amount: Amount, currency: str, places: int = 0) -> str:
    """An amount unrounded, with at least `places` decimals, or else the currency's."""
    whole, _, fraction = str(amount).lstrip("-").partition(".")
    number = f"{int(whole):,}.{fraction.ljust(places or decimal_places(currency), '0')}".rstrip(".")
    return ("\N{MINUS SIGN}" if amount < Amount() else "") + symbol(currency) + number


def money_text(amount: Amount, currency: str) -> str:
    """An amount rounded to the currency's decimals, or to two digits if those would all but hide it."""
    if amount and abs(amount.fraction) < Fraction(10, 10 ** decimal_places(currency)):
        return exact_text(rounded_to(amount, _SMALL_DIGITS - 1 - amount.decimal.adjusted()), currency)
    return exact_text(rounded(amount, currency), currency)


def count_text(count: int) -> str:
    return f"{count:,}"


def percent_text(share: float) -> str:
    """A share that is rounded neither to none nor to all."""
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def change_text(current: Amount | int, previous: Amount | int) -> str:
    now, before = (one.fraction if isinstance(one, Amount) else Fraction(one) for one in (current, previous))
    if now == before:
        return "Unchanged"
    direction = "Up" if now > before else "Down"
    return f"{direction} {percent_text(float(abs(now / before - 1)))}" if before else direction


def duration_text(milliseconds: float | None) -> str:
    if milliseconds is None:
        return NOTHING
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:,.2f} s"
    return f"{milliseconds:.{0 if milliseconds >= 100 else 1}f} ms"


def month_text(name: str) -> str:
    return f"{date.fromisoformat(f'{name}-01'):%B %Y}"


def meter_name(meter: str, ttl: str | None = None) -> str:
    return label_of(meter, ttl).capitalize()


def ttl_columns(prices: Iterable[Price]) -> dict[int, str]:
    """The TTLs that any of the prices sell, by seconds, since one price may call an hour "60m"."""
    sold = sorted({one for price in prices for one in price.per_million.ttls()})
    return {seconds: ttl_name(seconds) for seconds in sold}


def _data(value: object, text: str, tooltip: str = "") -> Markup:
    title = Markup(' title="{}"').format(tooltip) if tooltip not in ("", text) else ""
    return Markup('<data value="{}"{}>{}</data>').format(value, title, text)


def _money(amount: Amount, currency: str) -> Markup:
    return _data(amount, money_text(amount, currency), exact_text(amount, currency))


def _fine(amount: Amount, currency: str) -> Markup:
    """An amount with six decimals, so that the points line up in a column of single requests."""
    if not (shown := rounded_to(amount, _FINE_PLACES)) and amount:
        return _money(amount, currency)
    return _data(amount, exact_text(shown, currency, _FINE_PLACES), exact_text(amount, currency))


def _exact(amount: Amount, currency: str) -> Markup:
    return _data(amount, exact_text(amount, currency))


def _count(count: int) -> Markup:
    return _data(count, count_text(count))


def _compact(count: int) -> Markup:
    for scale, letter in _SCALES if count >= 10_000 else ():
        if count >= scale * 0.99995:
            return _data(count, f"{count / scale:.1f}{letter}", count_text(count))
    return _count(count)


def _duration(milliseconds: float | None) -> Markup | str:
    return NOTHING if milliseconds is None else _data(milliseconds, duration_text(milliseconds))


def _moment(pattern: str, back: timedelta = timedelta()) -> Callable[..., Markup | str]:
    @jinja2.pass_context
    def show(
        context: jinja2.runtime.Context, moment: datetime | None, timezone: str | None = None
    ) -> Markup | str:
        """Format a time in the console's zone. An invoice gives its own, so that its dates never change."""
        if moment is None:
            return NOTHING
        local = (moment - back).astimezone(ZoneInfo(timezone) if timezone else context["zone"])
        text = f"{local.day} {local:{pattern}}"
        return Markup('<time datetime="{}">{}</time>').format(local.isoformat(timespec="seconds"), text)

    return show


_day, _minute = _moment("%b %Y"), _moment("%b %Y, %H:%M")
_last_day = _moment("%b %Y", back=timedelta.resolution)  # of a period that ends then


@jinja2.pass_context
def _until(context: jinja2.runtime.Context, start: datetime, end: datetime) -> Markup:
    """A half-open range: in days if it is made of whole ones, and only up to now if it is not over."""
    in_days = all(one.astimezone(context["zone"]).time() == time() for one in (start, end))
    first, last = (_day, _last_day) if in_days else (_minute, _minute)
    is_running = start <= context["now"] < end
    return Markup("{} to {}").format(first(context, start), "now" if is_running else last(context, end))


FILTERS: dict[str, Callable[..., Any]] = {
    "money": _money,
    "fine": _fine,
    "exact": _exact,
    "number": _count,
    "compact": _compact,
    "percent": percent_text,
    "change": change_text,
    "duration": _duration,
    "total": Amount.sum,
    "words": lambda code: re.sub(r"[._]", " ", code).capitalize(),
    "json": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "meter_name": meter_name,
    "day": _day,
    "last_day": _last_day,
    "minute": _minute,
    "until": _until,
    "second": _moment("%b %Y, %H:%M:%S"),
    "month": month_text,
}
