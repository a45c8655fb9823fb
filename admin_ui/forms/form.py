import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec

from saltgate.admin_ui.forms.fields import Choice, Field
from saltgate.billing.core.amounts import decode_amount
from saltgate.billing.core.errors import BillingError, ConflictError, InvalidInputError
from saltgate.billing.core.fields import located

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

_PLAINER = {
    r"`str` of length <= (\d+)": r"at most \1 characters",
    "`int` >=": "at least",
    "`int` <=": "at most",
}


class Confirmation(NamedTuple):
    """What a form will do as it is filled in, and the warnings about that."""

    outcome: str
    warnings: list[str]


@dataclass
class Form:
    """A form, with what was typed into it and its errors. `initial` has the fields' values, by their paths.

    A string among the `parts` is a heading. `back` is the page that the form returns to.
    """

    title: str
    parts: Sequence[Field | str] = ()
    _: KW_ONLY
    submit: str = "Save"
    back: str = "/"
    intro: str = ""
    is_dangerous: bool = False
    initial: object = None

    def __post_init__(self) -> None:
        self.fields = {part.name: part for part in self.parts if isinstance(part, Field)}
        self.shown = {name: _text_in(self.initial, one) for name, one in self.fields.items()}
        self.typed = dict(self.shown)
        self.values: dict[str, Any] = {}
        self.errors: dict[str, str] = {}  # by field, and "" for the form as a whole
        self.confirmation: Confirmation | None = None  # while the user is being asked for it

    @property
    def sections(self) -> dict[str, list[Field]]:
        """The fields by the heading that they follow."""
        sections: dict[str, list[Field]] = {}
        heading = ""
        for part in self.parts:
            if isinstance(part, str):
                heading = part
            else:
                sections.setdefault(heading, []).append(part)
        return sections

    @property
    def confirmation_token(self) -> str:
        """Sent back with the form, so that confirming one outcome never confirms another."""
        return hashlib.sha256(msgspec.json.encode([self.confirmation, self.typed])).hexdigest()

    def in_words(self, field: Field) -> str | None:
        if not (text := self.typed[field.name]):
            return None
        return field.options[field.parse(text)] if isinstance(field, Choice) else f"{text} {field.unit}"

    def saved(self, subject: str) -> str:
        """A notice that says which of the subject's fields were changed."""
        labels = ", ".join(self.fields[name].label for name in self._changed())
        return f"Saved {subject}: {labels}." if labels else "Nothing was changed."

    def read(self, sent: Mapping[str, str | bytes]) -> bool:
        """Parse what was sent into `values` and `errors`, true if valid. An empty field is `None`."""
        with suppress(msgspec.DecodeError):
            self.shown |= msgspec.json.decode(sent.get("shown", ""), type=dict[str, str])
        for name, field in self.fields.items():
            typed = sent.get(name, "")
            if isinstance(typed, bytes) and field.control == "file":
                self.values[name] = typed
                continue
            self.typed[name] = text = typed if isinstance(typed, str) else ""
            try:
                self.values[name] = _parsed(field, text)
            except ValueError as error:
                self.errors[name] = f"{error}."
        return not self.errors

    def new(self, schema: type[T], **more: object) -> T:
        """The values as a new `schema`. Empty fields get its defaults."""
        given = {name: value for name, value in self.values.items() if value is not None}
        return _converted(given | more, schema)

    def change(self, schema: type[T], **more: object) -> T:
        """A `schema` with only the fields that the user changed, so that it undoes nobody else's change."""
        return _converted({name: self.values[name] for name in self._changed()} | more, schema)

    def applied_to(self, current: S, **more: object) -> S:
        """`current` with those of its fields that the user changed. Emptied ones get their defaults."""
        own = [name for name in self._changed() if hasattr(current, name.split(".")[0]) and name not in more]
        for name in own:
            self.check_unchanged(name, current)
        changes = {name: msgspec.UNSET if self.values[name] is None else self.values[name] for name in own}
        return _converted(changes | more, type(current), msgspec.to_builtins(current))

    def check_unchanged(self, name: str, current: object) -> None:
        """Refuses the form, once, if someone else has changed a field since it was shown."""
        seen, self.shown[name] = self.shown[name], _text_in(current, self.fields[name])
        if _differ(seen, text := self.shown[name]) and _differ(self.typed[name], text):
            deed = f"changed it to {text}" if text else "emptied it"
            raise ConflictError(f"Someone else has {deed}. To replace that, send the form again.", param=name)

    def add_error(self, error: BillingError) -> None:
        """Show a service's error at its field, with labels in place of the API's paths."""
        message = str(error)
        for name, field in self.fields.items():
            message = message.replace(
                f"'{name}'", f"\N{LEFT DOUBLE QUOTATION MARK}{field.label}\N{RIGHT DOUBLE QUOTATION MARK}"
            )
        at_fault = (name for name in self.fields if f"{error.param}.".startswith(f"{name}."))
        self.errors[next(at_fault, "")] = message

    def _changed(self) -> list[str]:
        return [name for name, text in self.typed.items() if _differ(text, self.shown[name])]


def _text_in(value: Any, field: Field) -> str:
    for step in field.name.split("."):
        value = value.get(step) if isinstance(value, Mapping) else getattr(value, step, None)
    return "" if value is None else field.text_of(value)


def _differ(text: str, other: str) -> bool:
    """A browser has line endings of its own."""
    return text.splitlines() != other.splitlines()


def _parsed(field: Field, typed: str) -> Any:
    if "\0" in typed:
        raise ValueError("Expected text without NUL characters")
    if typed.strip():
        return field.parse(typed)
    if field.required:
        raise ValueError("This is required")
    return field.if_empty


def _converted(by_path: Mapping[str, object], schema: type[T], body: dict[str, Any] | None = None) -> T:
    """`body` with the values set in it, or taken out of it if they are unset, as a `schema`."""
    body = body or {}
    for path, value in by_path.items():
        *outer, name = path.split(".")
        inner = body
        for step in outer:
            inner = inner.setdefault(step, {})
        inner[name] = value
        if value is msgspec.UNSET:
            del inner[name]
    try:
        return msgspec.convert(body, schema, dec_hook=lambda kind, value: decode_amount(kind, str(value)))
    except msgspec.ValidationError as error:
        problem, path = located(error)
        for pattern, words in _PLAINER.items():
            problem = re.sub(pattern, words, problem)
        raise InvalidInputError(f"{problem}.", param=path.partition("[")[0]) from None
