"""Whom and what a tenant says that a request is for: one end user, and any tags."""

import hashlib
from typing import Literal

from msgspec import Struct

from saltgate.billing.core.errors import InvalidInputError

Kind = Literal["end_user", "tag"]

LONGEST_NAME = 256
MOST_TAGS = 16  # of a request
MOST_NAMES: dict[Kind, int] = {"end_user": 2_000_000, "tag": 100_000}  # of a tenant in a month

OTHERS = "(others)"
"""Stands for the names that are not kept: those past `MOST_NAMES`, and end users who were erased."""

_READABLE_PART = 64
_DIGEST_DIGITS = 32


class Attribution(Struct, frozen=True):
    """A request's end user and its tags, each as `recorded_name` gives it."""

    end_user: str | None = None
    tags: tuple[str, ...] = ()


UNATTRIBUTED = Attribution()


def recorded_name(text: str) -> str:
    """The name under which an end user or a tag is kept. Applying it again changes nothing.

    Text that is too long, or that could not be stored or told apart on a page, becomes its readable start and
    a hash of all of it. So no request is refused for its name, and no two names become one.
    """
    if len(text) <= LONGEST_NAME and text.isprintable() and text == text.strip() and text != OTHERS:
        return text
    readable = "".join(filter(str.isprintable, text[:_READABLE_PART])).strip()
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{readable}~{digest[:_DIGEST_DIGITS]}"


def checked_end_user(text: str) -> str:
    """The name of one end user, whether it is given as it was sent or as it is shown."""
    if text in ("", OTHERS):
        raise InvalidInputError.of("end_user", "must name one end user.")
    return recorded_name(text)


def wanted_name(text: str | None) -> str | None:
    """The name that a filter asks for, whether it is given as it was sent or as it is shown."""
    return text if text == OTHERS else recorded_name(text) if text else None
