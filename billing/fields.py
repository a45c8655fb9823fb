"""Rules for input that several domains share."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from babel.numbers import is_currency
from msgspec import Meta, ValidationError

from billing.amounts import Amount
from billing.errors import InvalidInputError

Label = Annotated[str, Meta(max_length=200)]
Paragraph = Annotated[str, Meta(max_length=1000)]
Instant = Annotated[datetime, Meta(tz=True)]

_MOST_LINES = 12
_NOT_ZONES = "localtime", "posixrules", "Factory"  # files beside them, which differ between hosts
_LOCATED = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", re.DOTALL)
_EMAIL = re.compile(r"[^@\s,;<>]+@[^@\s,;<>]+\.[^@\s,;<>]+")


def located(error: ValidationError) -> tuple[str, str]:
    """The problem, and the path of the field that has it."""
    parts = _LOCATED.fullmatch(str(error))
    assert parts
    return parts[1], (parts[2] or "").removesuffix("[...]")


def checked_label(text: str, param: str) -> str:
    """One line of text, without the space around it."""
    if not text.strip():
        raise InvalidInputError(f"'{param}' must not be empty.", param=param)
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text.strip()):
        raise InvalidInputError(
            f"'{param}' must be one line of text, with no control characters.", param=param
        )
    return text.strip()


def optional_label(text: str | None, param: str) -> str | None:
    return checked_label(text, param) if text and text.strip() else None


def optional_paragraph(text: str | None, param: str) -> str | None:
    """A few lines, such as an address. Empty ones are left out."""
    lines = [checked_label(line.expandtabs(1), param) for line in (text or "").splitlines() if line.strip()]
    if len(lines) > _MOST_LINES:
        raise InvalidInputError(f"'{param}' must have at most {_MOST_LINES} lines.", param=param)
    return "\n".join(lines) or None


def optional_email(text: str | None, param: str) -> str | None:
    if (address := optional_label(text, param)) and not _EMAIL.fullmatch(address):
        raise InvalidInputError(f"'{param}' must be one email address, not {address!r}.", param=param)
    return address


def checked_positive(amount: Amount, param: str) -> Amount:
    if not amount:
        raise InvalidInputError(f"'{param}' must be more than 0.", param=param)
    return amount


def checked_percent(percent: Amount, param: str) -> Amount:
    if percent > Amount(100):
        raise InvalidInputError(f"'{param}' must be from 0 to 100, not {percent}.", param=param)
    return percent


def checked_zone(name: str) -> ZoneInfo:
    try:
        if name in _NOT_ZONES:
            raise ZoneInfoNotFoundError
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        message = f"'timezone' must be an IANA name such as Europe/Paris, not {name!r}."
        raise InvalidInputError(message, param="timezone") from None


def checked_currency(code: str) -> str:
    if not is_currency(normal := code.strip().upper()):
        raise InvalidInputError(
            f"'currency' must be an ISO 4217 code such as USD, not {code!r}.", param="currency"
        )
    return normal


def checked_time(moment: datetime, param: str) -> datetime:
    # Near the ends of the calendar, a change of time zone overflows.
    if not 1900 <= moment.year <= 9000:
        raise InvalidInputError(f"'{param}' must lie between the years 1900 and 9000.", param=param)
    return moment
