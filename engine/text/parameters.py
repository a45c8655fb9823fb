"""What a value between tags means. `12` is a number or a string, and only its tool's schema can say which.

The grammar and the reader both go by this, so that what the one lets through, the other reads as valid.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn
from urllib.parse import unquote

from saltgate.engine.text.chat import Json
from saltgate.engine.text.strings import STRING_KEYWORDS, can_be_unquoted

WORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
"""How null and booleans may be spelled. Templates write them in Python's way, and so their models do."""
CONTAINERS = frozenset({"array", "object"})
COMPOSING = {"$ref", "allOf", "anyOf", "oneOf"}
CONDITIONAL = {"not", "if", "$dynamicRef", "$recursiveRef"}
OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
OBJECT_KEYWORDS |= {"minProperties", "maxProperties", "unevaluatedProperties"}
OBJECT_KEYWORDS |= {"dependencies", "dependentRequired", "dependentSchemas"}

_ASSERTING = {"type", "enum", "const"} | COMPOSING | CONDITIONAL | OBJECT_KEYWORDS | STRING_KEYWORDS
_ASSERTING |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ASSERTING |= {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ALL_TYPES = frozenset(_TYPES.values())
_FROM_PYTHON = {"None": "null", "True": "true", "False": "false"}
_IN_A_NUMBER = re.compile(r"[-+.0-9eE]*")
_MOST_STEPS = 128  # for each value, since references can loop, or fan out without bound


@dataclass(frozen=True)
class Parameter:
    """One parameter of a tool. `types` has every type that its schema may allow.

    `cases` is that schema as a choice among schemas of one type that refer to no other, if it can be put so.
    """

    schema: Any
    types: frozenset[str]
    cases: list[Json] | None

    @property
    def is_container(self) -> bool:
        """Whether it is a list or an object. Every grammar holds those to JSON, so they can be streamed."""
        return bool(self.types & CONTAINERS) and "string" not in self.types

    @cached_property
    def is_quoted(self) -> bool:
        """Whether an enforced string is written as JSON, since bare text could not be held to the schema."""
        if "string" not in self.types:
            return False
        if self.cases is None:
            return True
        strings = [case for case in self.cases if case["type"] == "string"]
        others = [case for case in self.cases if case["type"] != "string"]
        # A string that looks like one of the others is read as that, so each such value must be valid.
        if not all(map(can_be_unquoted, strings)) or not all(map(takes_all, others)):
            return True
        return bool(self.types & CONTAINERS) and not any(map(takes_all, strings))

    def may_be_json(self, start: str) -> bool:
        """Whether a value that begins so may yet be anything but the string that it spells."""
        openers = {"[": "array" in self.types, "{": "object" in self.types, '"': self.is_quoted}
        return (
            openers.get(start[:1], not start)
            or any(word.startswith(start) for name in self.types & WORDS.keys() for word in WORDS[name])
            or bool(self.types & {"integer", "number"} and _IN_A_NUMBER.fullmatch(start))
        )

    def as_json(self, text: str) -> str | None:
        """A value's text as JSON, or `None` if the value is the string that it spells."""
        written = _FROM_PYTHON.get(text, text)
        with suppress(ValueError, RecursionError):
            if self.may_be_json(text) and _types_of(json.loads(written, parse_constant=_refuse)) & self.types:
                return written
        return None


class Parameters:
    """One tool's parameters. Its schema may be any JSON, since a tool that is not enforced is not checked."""

    def __init__(self, schema: Json) -> None:
        self._root = schema
        self._enums: dict[int, frozenset[str]] = {}
        reference = schema.get("$ref") if schema.keys() & _ASSERTING <= {"$ref", "type"} else None
        self.schema: Json = target if isinstance(target := resolved(reference, schema), dict) else schema
        self.listed = _properties(self.schema)
        self.unlisted = self._parameter(self.schema.get("additionalProperties", True))

    def of(self, key: str) -> Parameter:
        if key in self.listed:
            return self._parameter(self.listed[key])
        found = [properties[key] for properties in self._in_branches if key in properties]
        return self._parameter({"anyOf": found}) if found else self.unlisted

    @property
    def names(self) -> list[str]:
        """Every key that has a schema of its own."""
        return list(dict.fromkeys(key for one in (self.listed, *self._in_branches) for key in one))

    @cached_property
    def _in_branches(self) -> list[Json]:
        branches = [one for word in ("allOf", "anyOf", "oneOf") for one in _branches(self.schema, word)]
        return [
            _properties(resolved(one.get("$ref"), self._root) or one)
            for one in branches[:_MOST_STEPS]
            if isinstance(one, dict)
        ]

    def _parameter(self, schema: Any) -> Parameter:
        return Parameter(schema, self._types(schema, _steps()), self._cases(schema, _steps()))

    def _types(self, schema: Any, steps: Iterator[int]) -> frozenset[str]:
        if not next(steps, 0) or not isinstance(schema, dict):
            return _ALL_TYPES
        types, declared = _ALL_TYPES, schema.get("type")
        names = declared[: len(_TYPES)] if isinstance(declared, list) else [declared]
        if known := {name for name in _ALL_TYPES if name in names}:
            types &= known | ({"integer"} if "number" in known else set())
        if "const" in schema:
            types &= _types_of(schema["const"])
        if isinstance(values := schema.get("enum"), list):
            if id(values) not in self._enums:
                self._enums[id(values)] = frozenset().union(*map(_types_of, values))
            types &= self._enums[id(values)]
        if "$ref" in schema:
            types &= self._types(resolved(schema["$ref"], self._root), steps)
        for one in _branches(schema, "allOf")[:_MOST_STEPS]:
            types &= self._types(one, steps)
        for word in ("anyOf", "oneOf"):
            if 0 < len(branches := _branches(schema, word)) <= _MOST_STEPS:
                types &= frozenset().union(*(self._types(one, steps) for one in branches))
        return types

    def _cases(self, schema: Any, steps: Iterator[int]) -> list[Json] | None:
        if not next(steps, 0) or not (schema is True or isinstance(schema, dict)):
            return None
        node = {} if schema is True else {word: schema[word] for word in _ASSERTING if word in schema}
        if not node.keys() & (COMPOSING | CONDITIONAL):
            return [node | {"type": name} for name in sorted(self._types(node, _steps()))]
        if node.keys() == {"$ref"}:
            return self._cases(resolved(node["$ref"], self._root), steps)
        only = _branches(node, "allOf")
        branches = _branches(node, "anyOf") or (only if len(only) == 1 else [])
        if len(node) > 1 or not branches:
            return None
        cases = []
        for one in branches:
            if (found := self._cases(one, steps)) is None:
                return None
            cases += found
        return cases


def takes_all(case: Json) -> bool:
    """Whether every value of the case's type is valid."""
    idle = {"type"} if case["type"] == "string" else {"type", *STRING_KEYWORDS}
    return case["type"] == "null" or case.keys() <= idle


def resolved(reference: object, root: Json) -> Any:
    """What a `$ref` points at within `root`, or `None`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _types_of(value: object) -> frozenset[str]:
    is_whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    return frozenset({"integer" if is_whole else _TYPES[type(value)]})


def _properties(schema: Any) -> Json:
    listed = schema.get("properties") if isinstance(schema, dict) else None
    return listed if isinstance(listed, dict) else {}


def _branches(schema: Json, keyword: str) -> list[Any]:
    return branches if isinstance(branches := schema.get(keyword), list) else []


def _steps() -> Iterator[int]:
    return iter(range(_MOST_STEPS, 0, -1))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)  # Python would read NaN and Infinity, which are not JSON
