"""Rules for input that several domains share."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from babel.numbers import is_currency
from msgspec import UNSET, Meta, Struct, ValidationError
from msgspec.structs import asdict, replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError

Changed = TypeVar("Changed", bound=Struct)

Label = Annotated[str, Meta(max_length=200)]
Paragraph = Annotated[str, Meta(max_length=1000)]
PurchaseOrder = Annotated[str, Meta(max_length=140)]  # the most that Stripe prints
Instant = Annotated[datetime, Meta(tz=True)]

_MOST_LINES = 12
_NOT_ZONES = "localtime", "posixrules", "Factory"  # files beside them, which differ between hosts
_LOCATED = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", re.DOTALL)
_EMAIL = re.compile(r"[^@\s,;<>]+@[^@\s,;<>]+\.[^@\s,;<>]+")


def located(error: ValidationError) -> tuple[str, str]:
    """Split a msgspec error into the problem and the path of the field that has it."""
    parts = _LOCATED.fullmatch(str(error))
    assert parts
    return parts[1], (parts[2] or "").removesuffix("[...]")


def checked_label(text: str, param: str) -> str:
    """Return the text without the space around it, if it is one line and not empty."""
    if not text.strip():
        raise InvalidInputError.of(param, "must not be empty.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text.strip()):
        raise InvalidInputError.of(param, "must be one line of text, with no control characters.")
    return text.strip()


def optional_label(text: str | None, param: str) -> str | None:
    return checked_label(text, param) if text and text.strip() else None


def optional_paragraph(text: str | None, param: str) -> str | None:
    """Check a few lines of text, such as an address, and drop the empty ones."""
    lines = [checked_label(line.expandtabs(1), param) for line in (text or "").splitlines() if line.strip()]
    if len(lines) > _MOST_LINES:
        raise InvalidInputError.of(param, f"must have at most {_MOST_LINES} lines.")
    return "\n".join(lines) or None


def optional_email(text: str | None, param: str) -> str | None:
    if (address := optional_label(text, param)) and not _EMAIL.fullmatch(address):
        raise InvalidInputError.of(param, f"must be one email address, not {address!r}.")
    return address


def checked_positive(amount: Amount, param: str) -> Amount:
    if not amount:
        raise InvalidInputError.of(param, "must be more than 0.")
    return amount


def checked_percent(percent: Amount, param: str) -> Amount:
    if percent > Amount(100):
        raise InvalidInputError.of(param, f"must be from 0 to 100, not {percent}.")
    return percent


def checked_zone(name: str) -> ZoneInfo:
    try:
        if name in _NOT_ZONES:
            raise ZoneInfoNotFoundError
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        problem = f"must be an IANA name such as Europe/Paris, not {name!r}."
        raise InvalidInputError.of("timezone", problem) from None


def checked_currency(code: str) -> str:
    if not is_currency(normal := code.strip().upper()):
        raise InvalidInputError.of("currency", f"must be an ISO 4217 code such as USD, not {code!r}.")
    return normal


def checked_time(moment: datetime, param: str) -> datetime:
    # Near the ends of the calendar, a change of time zone overflows.
    if not 1900 <= moment.year <= 9000:
        raise InvalidInputError.of(param, "must lie between the years 1900 and 9000.")
    return moment


def with_changes(current: Changed, change: Struct, *others: str) -> Changed:
    """`current` with the fields that `change` sets, down through nested structs, but for the `others`."""
    values = {
        name: with_changes(getattr(current, name), value) if isinstance(value, Struct) else value
        for name, value in asdict(change).items()
        if value is not UNSET and name not in others
    }
    return replace(current, **values)
