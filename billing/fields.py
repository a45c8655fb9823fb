"""Rules for input that several domains share."""

import unicodedata
from datetime import datetime
from typing import Annotated

from babel.numbers import is_currency
from msgspec import Meta

from billing.errors import InvalidInputError

Label = Annotated[str, Meta(max_length=200)]
Instant = Annotated[datetime, Meta(tz=True)]


def checked_label(text: str, param: str) -> str:
    """One line of text, without the space around it."""
    if not text.strip():
        raise InvalidInputError(f"'{param}' must not be empty.", param=param)
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text.strip()):
        raise InvalidInputError(
            f"'{param}' must be one line of text, with no control characters.", param=param
        )
    return text.strip()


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
