"""Reads numbers and dates as spreadsheets show them. Each reader raises `ValueError` sooner than guess."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, tzinfo

import dateutil.parser
from babel import UnknownLocaleError
from babel.numbers import get_currency_symbol

from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.importing.schemas import DateOrder, DecimalMark

_DECORATED = re.compile(r"'?(?P<before>[^\d.,+\-]*)(?P<number>.*?\d)\s*(?P<after>[^\d.,]*)", re.DOTALL)
_MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_YEAR_FIRST = re.compile(r"\d{4}\D")
_DOTTED = re.compile(r"\d\d?\. ?\d\d?\.")  # those who write dots put the day first
_FILLERS = datetime.fromisoformat("2000-01-01"), datetime.fromisoformat("2004-03-03")


def decimal_mark_of(numbers: Iterable[str]) -> DecimalMark | None:
    """The decimal mark that a file's numbers show, if they agree."""
    shown: set[DecimalMark] = set()
    for parts in filter(None, (_DECORATED.fullmatch(_plain(text)) for text in numbers)):
        if len(readings := _readings(parts["number"])) == 1:
            shown.update(readings)
    return shown.pop() if len(shown) == 1 else None


def read_amount(text: str, currency: str, mark: DecimalMark | None) -> Amount:
    parts = _DECORATED.fullmatch(_plain(text))
    if not parts or not (readings := _readings(parts["number"])):
        raise ValueError(f"{text!r} is not a rate such as 1.25.")
    for sign in filter(None, (parts["before"].strip(), parts["after"].strip())):
        if sign not in _signs(currency):
            raise ValueError(f"{text!r} has {sign!r} in it, but this price is in {currency}.")
    if mark and mark not in readings:
        raise ValueError(f"{text!r} is not written with a decimal {mark}, as the file is.")
    if not mark and len(set(readings.values())) > 1:
        raise ValueError(
            f"{text!r} may be {readings['point']} or {readings['comma']}; set 'decimal' to point or comma."
        )
    return Amount.parse(readings[mark] if mark else readings.popitem()[1])


def read_count(text: str) -> int:
    for reading in _readings(_plain(text).removeprefix("'")).values():
        whole, _, fraction = reading.partition(".")
        if whole.isdecimal() and len(whole) < 10 and fraction in ("", "0", "00"):
            return int(whole)
    raise ValueError(f"{text!r} is not a whole number of up to nine digits.")


def read_time(text: str, zone: tzinfo, order: DateOrder | None) -> datetime:
    """Read a date or a time. One without an offset is in `zone`."""
    plain = _plain(text).removeprefix("'")
    possible = [True] if _DOTTED.match(plain) else [True, False]
    day_first = [order == "dmy"] if order else possible
    try:
        readings = {_parse_time(plain, one) for one in ([False] if _YEAR_FIRST.match(plain) else day_first)}
    except (ValueError, ArithmeticError, Warning):
        raise ValueError(f"{text!r} is not a date such as 2027-01-31 or 2027-01-31T12:00:00Z.") from None
    if len(readings) > 1:
        raise ValueError(f"{text!r} may have its day or its month first; set 'date_order' to dmy or mdy.")
    moment = readings.pop()
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _parse_time(text: str, day_first: bool) -> datetime:
    with warnings.catch_warnings(action="error"):  # as of a zone's name that it does not know
        first, second = (dateutil.parser.parse(text, default=one, dayfirst=day_first) for one in _FILLERS)
    if first != second or re.fullmatch(r"[\d.]{,7}", text):
        raise ValueError("a part of the date is missing, or it is a spreadsheet's count of days")
    return first


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def _readings(number: str) -> dict[DecimalMark, str]:
    """The number as a plain decimal, under each decimal mark with which it is well formed."""
    readings = {}
    for name, (point, group) in _MARKS.items():
        whole = rf"\d*|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+"
        if parts := re.fullmatch(rf"([+-]?)({whole})(?:[{point}](\d+))?([eE][+-]?\d+)?", number):
            sign, digits, fraction, exponent = parts.groups("")
            readings[name] = sign + re.sub(r"\D", "", digits) + (fraction and f".{fraction}") + exponent
    return readings


def _signs(currency: str) -> set[str]:
    international = get_currency_symbol(currency, "en")
    signs = {currency, international, international[-1] if not international.isalpha() else currency}
    with suppress(UnknownLocaleError, ValueError):
        signs.add(_plain(get_currency_symbol(currency, f"und_{currency[:2]}")))  # as it is written at home
    return signs | {get_currency_symbol(currency, "en_001")}
