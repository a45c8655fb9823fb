"""The keywords of JSON Schema that assert something, and the form that each one's value must have."""

from collections.abc import Callable
from typing import Any

from saltgate.engine.grammar.bounds import is_number
from saltgate.engine.text.cases import ALL_TYPES, ASSERTING, KEYWORDS_OF, declared_types
from saltgate.engine.text.chat import Json


class UnenforceableError(Exception):
    """A keyword cannot be enforced. The message is a predicate, such as "is not supported"."""


def is_count(value: object) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_type(value: object) -> bool:
    return isinstance(value, str) and value in ALL_TYPES


_Form = tuple[str, Callable[[Any], bool]]
_TEXT: _Form = "a string", _is_text
_COUNT: _Form = "a whole number, and not negative", is_count
_NUMBER: _Form = "a number", is_number
_EXCLUSIVE: _Form = "a number", lambda value: isinstance(value, int | float)
_SCHEMA: _Form = "a schema", _is_schema
_SCHEMAS: _Form = "a list of schemas", lambda value: isinstance(value, list)
_NAMED: _Form = "an object of schemas", lambda value: isinstance(value, dict)

# Each comes after those that its meaning depends on.
_FORMS: dict[str, _Form] = {
    "type": (
        "a type's name or a list of them",
        lambda value: _is_type(value) or _is_list_of(_is_type)(value),
    ),
    "not": _SCHEMA,
    "const": ("a value", lambda _: True),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "$ref": _TEXT,
    "allOf": _SCHEMAS,
    "anyOf": _SCHEMAS,
    "oneOf": _SCHEMAS,
    "minimum": _NUMBER,
    "maximum": _NUMBER,
    "exclusiveMinimum": _EXCLUSIVE,
    "exclusiveMaximum": _EXCLUSIVE,
    "multipleOf": ("a positive number", lambda value: is_number(value) and value > 0),
    "minLength": _COUNT,
    "maxLength": _COUNT,
    "pattern": _TEXT,
    "format": _TEXT,
    "minItems": _COUNT,
    "maxItems": _COUNT,
    "prefixItems": _SCHEMAS,
    "items": ("a schema", lambda value: isinstance(value, dict | bool | list)),
    "additionalItems": _SCHEMA,
    "unevaluatedItems": _SCHEMA,
    "required": ("a list of names", _is_list_of(_is_text)),
    "properties": _NAMED,
    "patternProperties": _NAMED,
    "additionalProperties": _SCHEMA,
    "unevaluatedProperties": _SCHEMA,
    "propertyNames": _SCHEMA,
    "minProperties": _COUNT,
    "maxProperties": _COUNT,
}
_RANKS = {keyword: rank for rank, keyword in enumerate([*_FORMS, *sorted(ASSERTING - _FORMS.keys())])}
_OF_SOME_TYPE = set[str]().union(*KEYWORDS_OF.values())


def asserted_by(schema: Json) -> list[str]:
    """The keywords of a schema that rule something out, in an order in which to apply them."""
    keywords = [one for one in schema if one in _RANKS and not _is_idle(one, schema)]
    return sorted(keywords, key=_RANKS.__getitem__)


def check_form(keyword: str, value: object) -> None:
    if keyword not in _FORMS:
        raise UnenforceableError("is not supported")
    description, fits = _FORMS[keyword]
    if not fits(value):
        raise UnenforceableError(f"must be {description}")


def _is_idle(keyword: str, schema: Json) -> bool:
    match keyword:
        case "if":
            return "then" not in schema and "else" not in schema
        case "unevaluatedProperties" if "additionalProperties" in schema:
            return True
        case "unevaluatedItems" if "items" in schema:
            return not isinstance(schema["items"], list) or "additionalItems" in schema
        case "additionalItems" if not isinstance(schema.get("items"), list):
            return True
        case "uniqueItems" | "dependencies" | "dependentRequired" | "dependentSchemas" if not schema[keyword]:
            return True
    return keyword in _OF_SOME_TYPE and not any(
        keyword in KEYWORDS_OF[name] for name in declared_types(schema)
    )
