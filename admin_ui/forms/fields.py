"""The kinds of field. Each parses what was typed, or raises `ValueError` with what to type instead."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, date, datetime, tzinfo
from typing import Any, ClassVar

from saltgate.billing.accounts.limits import LimitsByModel
from saltgate.billing.accounts.limits_text import format_model_limits, parse_model_limits
from saltgate.billing.core.amounts import Amount

_WHOLE_NUMBER = re.compile(r"[0-9]{1,18}|[0-9]{1,3}([,\s_][0-9]{3}){1,5}")


@dataclass(frozen=True)
class Field:
    """One line of text. `name` is its path in the operator API's body, so an error finds its field."""

    control: ClassVar[str] = "text"

    name: str
    label: str
    hint: str = ""
    _: KW_ONLY
    required: bool = False
    if_empty: object = None
    is_wide: bool = False
    unit: str = ""
    suggestions: Sequence[str] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)

    def parse(self, typed: str) -> Any:
        return typed.strip()

    def text_of(self, value: Any) -> str:
        return str(value)


class Paragraph(Field):
    control = "textarea"


class Email(Field):
    control = "email"


class Password(Field):
    control = "password"

    def parse(self, typed: str) -> str:
        return typed


class Upload(Field):
    control = "file"


class Money(Field):
    control = "decimal"

    def parse(self, typed: str) -> Amount:
        return Amount.parse(typed)


class Count(Field):
    control = "numeric"

    def parse(self, typed: str) -> int:
        return whole_number(typed)


class Day(Field):
    control = "date"

    def parse(self, typed: str) -> date:
        return _on_the_calendar(typed, "a date, such as 2027-01-31").date()


@dataclass(frozen=True, kw_only=True)
class Moment(Field):
    control = "datetime-local"

    zone: tzinfo

    def parse(self, typed: str) -> datetime:
        moment = _on_the_calendar(typed, "a date and time, such as 2027-01-31 12:00")
        return moment.replace(tzinfo=moment.tzinfo or self.zone).astimezone(UTC)

    def text_of(self, value: datetime) -> str:
        return f"{value.astimezone(self.zone):%Y-%m-%dT%H:%M}"


@dataclass(frozen=True, kw_only=True)
class CommaList(Field):
    """Values with commas between them."""

    each: Callable[[str], Any] = str.strip

    def parse(self, typed: str) -> list[Any]:
        if not (parts := list(filter(str.strip, typed.split(",")))):
            raise ValueError("Expected values between the commas, or an empty field")
        return list(map(self.each, parts))

    def text_of(self, value: Sequence[object]) -> str:
        return ", ".join(map(str, value))


class AllowedModels(CommaList):
    """An empty field allows all models, so an empty list, which allows none, needs words of its own."""

    NONE = "no model"

    def parse(self, typed: str) -> list[str]:
        return [] if typed.strip().lower() == self.NONE else super().parse(typed)

    def text_of(self, value: Sequence[object]) -> str:
        return super().text_of(value) or self.NONE


@dataclass(frozen=True, kw_only=True)
class ModelLimitLines(Paragraph):
    """A line of limits for each model. `model` checks a name."""

    model: Callable[[str], str]

    def parse(self, typed: str) -> LimitsByModel:
        return {self.model(name): limits for name, limits in parse_model_limits(typed).items()}

    def text_of(self, value: LimitsByModel) -> str:
        return format_model_limits(value)


@dataclass(frozen=True, kw_only=True)
class Choice(Field):
    """A drop-down list. `options` are labels by value, and `blank` labels the empty choice, if any."""

    control = "select"

    options: Mapping[Any, str]
    blank: str = ""

    def parse(self, typed: str) -> Any:
        for value in self.options:
            if str(value) == typed:
                return value
        raise ValueError("Expected one of the choices in the list")


def whole_number(typed: str) -> int:
    if not _WHOLE_NUMBER.fullmatch(typed.strip()):
        raise ValueError("Expected a whole number, such as 1000")
    return int(re.sub(r"\D", "", typed))


def _on_the_calendar(typed: str, expected: str) -> datetime:
    try:
        moment = datetime.fromisoformat(typed.strip())
    except ValueError:
        raise ValueError(f"Expected {expected}") from None
    if not 1970 <= moment.year <= 9000:
        raise ValueError("Expected a year from 1970 to 9000")
    return moment
