"""What the readers of configs and exports share. Their errors never quote a value, which may be a secret."""

import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import located
from saltgate.billing.core.text import decode_text

T = TypeVar("T")

Fields = dict[str, Any]
Number = Annotated[float, msgspec.Meta(ge=0)]
"""As LiteLLM keeps it. `exact` gives the decimal that was written, and only that is computed with."""

_LARGEST = 10**12
_LONGEST_NAME = 200
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def exact(number: float) -> Fraction:
    return Fraction(repr(min(number, _LARGEST)))


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise InvalidInputError(f"It is larger than {most_bytes >> 20} MiB.")
        return decode_text(content, "cp1252") if content else ""
    except (OSError, InvalidInputError, ValueError) as error:
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def converted(value: object, schema: type[T], place: str) -> T:
    """A field that is null counts as left out, and a number may be text."""
    try:
        return msgspec.convert(_without_nulls(value), schema, strict=False)
    except msgspec.ValidationError as error:
        problem, field = located(error)
        problem = problem.replace("`float | null`", "`float`").replace("`float`", "a number such as 10.5")
        raise InvalidInputError(f"{place}: {f'{field}: ' if field else ''}{problem}") from None
    except RecursionError:
        raise InvalidInputError(f"{place}: it is nested too deeply") from None


def fields_set(fields: Mapping[str, Any], *, but: Collection[str] = ()) -> list[str]:
    return [name for name, value in fields.items() if value and name not in but]


def one_line(text: str) -> str:
    """The text as a name may be here."""
    return " ".join(_CONTROLS.sub(" ", text).split())[:_LONGEST_NAME]


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {str(name): _without_nulls(one) for name, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
