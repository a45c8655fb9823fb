"""What a schema allows, as a choice among cases that have no references or alternatives left to follow."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from saltgate.engine.text.budget import Budget, OverBudgetError
from saltgate.engine.text.chat import Json

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPES.values())

_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS_OF: dict[str, set[str]] = {
    "null": set(),
    "boolean": set(),
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"prefixItems", "items", "additionalItems", "unevaluatedItems", "minItems", "maxItems"}
    | {"uniqueItems", "contains"},
    "object": {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"}
    | {"required", "propertyNames", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"},
}
COMPOSING = {"$ref", "allOf", "anyOf", "oneOf"}
CONDITIONAL = {"not", "if", "$dynamicRef", "$recursiveRef"}
ASSERTING = {"type", "enum", "const"}.union(COMPOSING, CONDITIONAL, *KEYWORDS_OF.values())

_DEEPEST = 32  # references can loop

Path = tuple[str | int, ...]
Value = tuple[str, Hashable]
"""A value of an `enum` or a `const`, with its type. All lists count as one, and so do all objects."""


class Case(NamedTuple):
    """Schemas that must all hold, and the types that they leave. "number" comes with "integer"."""

    nodes: tuple[Json, ...]
    types: frozenset[str]

    def takes_all(self, name: str) -> bool:
        """Whether every value of one of its types is valid."""
        bounding = KEYWORDS_OF[name] | {"enum", "const"}
        return name == "null" or not any(keyword in node for node in self.nodes for keyword in bounding)


class CaseFinder:
    """Finds the cases of the parts of one schema, which may be any JSON. `resolve` follows its references."""

    def __init__(self, resolve: Callable[[str], Any]) -> None:
        self._resolve = cache(resolve)
        self._enums: dict[int, tuple[dict[Value, None], frozenset[str]]] = {}

    def cases(self, schema: Any, budget: Budget, depth: int = 0) -> list[Case]:
        """Raises `OverBudgetError`."""
        budget.spend()
        if not isinstance(schema, dict):
            return [] if schema is False else [Case((), ALL_TYPES)]
        if depth > _DEEPEST:
            raise OverBudgetError
        cases = [Case((schema,), types)] if (types := self.own_types(schema)) else []
        for options in self._choices(schema):
            others = [case for one in options for case in self.cases(one, budget, depth + 1)]
            budget.spend(len(others) * sum(len(case.nodes) for case in cases))
            pairs = ((a.nodes + b.nodes, a.types & b.types) for a in cases for b in others)
            cases = [Case(nodes, types) for nodes, types in pairs if types]
        return cases

    def own_types(self, node: Json) -> frozenset[str]:
        """The types that a schema may allow, before its references and alternatives."""
        types = declared_types(node)
        if "not" in node:
            types -= self.excluded_types(node["not"]) or frozenset()
        if "const" in node:
            types &= {type_of(node["const"])}
        if isinstance(node.get("enum"), list):
            types &= self._enum(node["enum"])[1]
        return types

    def excluded_types(self, negated: Any) -> frozenset[str] | None:
        """The types that `{"not": negated}` rules out, or `None` if it rules out only part of one."""
        target = negated
        if isinstance(negated, dict) and _asserted(negated) == {"$ref"} and isinstance(negated["$ref"], str):
            target = self._resolve(negated["$ref"])
        if not isinstance(target, dict):
            return None if not isinstance(target, bool) else ALL_TYPES if target else frozenset()
        types, asserted = declared_types(target), _asserted(target)
        if asserted == {"type", "items"} and types == ALL_TYPES - {"object"} and target is not negated:
            return ALL_TYPES  # zod-to-json-schema's definition of "anything", when it writes for OpenAI
        return types if asserted <= {"type"} and ("integer" in types) == ("number" in types) else None

    def values(self, case: Case, budget: Budget) -> list[Value] | None:
        """The values that a case is limited to, in the schema's order, or `None` if it lists none."""
        listed = [self._enum(node["enum"])[0] for node in case.nodes if isinstance(node.get("enum"), list)]
        listed += [{_value(node["const"]): None} for node in case.nodes if "const" in node]
        if not listed:
            return None
        budget.spend(len(listed[0]) * len(listed))
        return [one for one in listed[0] if one[0] in case.types and all(one in each for each in listed)]

    def _choices(self, node: Json) -> Iterator[Iterable[Any]]:
        if isinstance(node.get("$ref"), str):
            yield [self._resolve(node["$ref"])]
        if isinstance(node.get("allOf"), list):
            yield from ([one] for one in node["allOf"])
        yield from (
            node[word] for word in ("anyOf", "oneOf") if isinstance(node.get(word), list) and node[word]
        )

    def _enum(self, values: list[Any]) -> tuple[dict[Value, None], frozenset[str]]:
        if id(values) not in self._enums:
            self._enums[id(values)] = dict.fromkeys(map(_value, values)), frozenset(map(type_of, values))
        return self._enums[id(values)]


def declared_types(node: Json) -> frozenset[str]:
    if (declared := node.get("type")) is None:
        return ALL_TYPES
    names = declared[: len(ALL_TYPES)] if isinstance(declared, list) else [declared]
    known = frozenset(name for name in ALL_TYPES if name in names)
    return known | {"integer"} if "number" in known else known or ALL_TYPES


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]


def named(node: Json, keyword: str) -> Json:
    """The schemas under a keyword such as `properties`, by name."""
    return schemas if isinstance(schemas := node.get(keyword), dict) else {}


def pointed_at(reference: str, root: Any) -> tuple[Any, Path]:
    """What a reference such as `#/$defs/a` points at within `root`, or `None`, and its path."""
    node, path = root, list[str | int]()
    try:
        for step in unquote(reference).split("/")[1:]:
            path.append(int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~"))
            node = node[path[-1]]
    except (LookupError, TypeError, ValueError):
        return None, ()
    return node if reference == "#" or reference.startswith("#/") else None, tuple(path)


def _asserted(node: Json) -> set[str]:
    return {keyword for keyword in ASSERTING if keyword in node}


def _value(value: Any) -> Value:
    return type_of(value), None if isinstance(value, list | dict) else value
