"""Rewrites a caller's schema in the part of JSON Schema that llguidance enforces exactly.

Every value that the result allows is valid, apart from the keywords that are reported as gaps.
"""

import json
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from saltgate.engine.grammar.bounds import has_inexact_number, narrow_bounds
from saltgate.engine.grammar.formats import FORMATS
from saltgate.engine.grammar.keys import KeyNames
from saltgate.engine.grammar.keywords import UnenforceableError, asserted_by, check_form
from saltgate.engine.grammar.notation import reference_to
from saltgate.engine.grammar.patterns.nodes import PatternError
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.reasons import TOO_COMPLEX
from saltgate.engine.grammar.references import References
from saltgate.engine.grammar.unions import Union
from saltgate.engine.text.budget import Budget, OverBudgetError
from saltgate.engine.text.cases import COMPOSING, CaseFinder, Path, declared_types, named
from saltgate.engine.text.chat import Json

Gaps = Mapping[Path, str]
"""Why each of some keywords is not enforced, as a predicate. The empty path stands for a whole schema."""

_LARGEST_COUNT = 2**31 - 1
# For each character of a schema: characters of its definitions, and steps of analysis.
_MOST_GROWTH, _STEPS_EACH = 4, 4
_LEAST_SIZE, _MOST_STEPS = 250, 400_000
_MAY_EVALUATE = COMPOSING | {"if", "contains", "dependentSchemas"}
_OF_A_DICT = {"type", "patternProperties", "propertyNames", "minProperties", "maxProperties"}


class Rewritten(dict[str, Any]):
    """A rewritten schema, with the path of the caller's."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path


class SchemaRewriter:
    """Rewrites one `schema`, and what that refers to as `definitions`.

    `keywords` has the path of each keyword that it met. Those that it is told are `omitted` become `gaps`.
    """

    def __init__(self, root: Json, translator: Translator, omitted: Gaps) -> None:
        self.keywords: list[Path] = []
        self.gaps: dict[Path, str] = {}
        self.definitions: Json = {}
        self.size = len(json.dumps(root))
        self._translator, self._omitted = translator, omitted
        self._references = References(root)
        self._finder = CaseFinder(lambda reference: self._references.target(reference)[0])
        self._room = _MOST_GROWTH * (_LEAST_SIZE + self.size)
        self._step_count = min(_STEPS_EACH * (_LEAST_SIZE + self.size), _MOST_STEPS)
        self._steps = Budget(self._step_count)
        self._names: dict[tuple[Path, frozenset[str]], str] = {}
        self._due: list[tuple[str, Any, Path, frozenset[str]]] = []
        self.schema = self._rewrite(root, ())
        for name, target, path, tags in self._due:
            self.definitions[name] = self._rewrite(target, path, tags)

    def _rewrite(self, schema: Any, path: Path, tags: frozenset[str] = frozenset()) -> Any:
        """`tags` are keys that tell the branches of a union apart, and so become required."""
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.gaps[path] = "must be a schema"
            return schema is not False
        node = Rewritten(path)
        for keyword in asserted_by(schema):
            self.keywords.append(place := (*path, keyword))
            try:
                if place in self._omitted:
                    raise UnenforceableError(self._omitted[place])
                check_form(keyword, schema[keyword])
                self._apply(keyword, schema, node, tags)
            except (UnenforceableError, PatternError, OverBudgetError) as error:
                self.gaps[place] = str(error) or TOO_COMPLEX
        if node.get("type") == []:
            return False
        if more := sorted(tags & node.get("properties", {}).keys() - set(node.get("required", ()))):
            node["required"] = [*node.get("required", ()), *more]
        narrow_bounds(node)
        _put_in_order(node, schema)
        return node or True

    def _apply(self, keyword: str, schema: Json, node: Rewritten, tags: frozenset[str]) -> None:
        value, path = schema[keyword], (*node.path, keyword)
        match keyword:
            case "not":
                if (excluded := self._finder.excluded_types(value)) is None:
                    raise UnenforceableError("can only rule out whole types")
                node["type"] = sorted(declared_types(node) - excluded)
            case "const" | "enum" if has_inexact_number(value):
                raise UnenforceableError("has a whole number past 2^53, which would be rounded")
            case "$ref":
                self._refer(value, node, tags)
            case "allOf":
                node[keyword] = self._each(value, path, tags)
            case "anyOf" | "oneOf":
                self._choose(keyword, schema, node, tags)
            case "pattern":
                _add_patterns(node, self._translator.conjuncts(value))
            case "format":  # the standard makes any other a hint
                _add_patterns(node, [FORMATS[value]] if value in FORMATS else [])
            case "prefixItems" | "items" if isinstance(value, list):
                node["prefixItems"] = self._each(value, path)
            case "unevaluatedItems" | "unevaluatedProperties" if schema.keys() & _MAY_EVALUATE:
                self._close(keyword, schema, node)
            case "items" | "additionalItems" | "unevaluatedItems":
                node["items"] = self._rewrite(value, path)
            case "properties":
                node[keyword] = {key: self._rewrite(one, (*path, key)) for key, one in value.items()}
            case "patternProperties":
                self._match_keys(schema, node)
            case "additionalProperties" | "unevaluatedProperties":
                node["additionalProperties"] = self._for_other_keys(keyword, schema, node)
            case "propertyNames":
                KeyNames(value, self._finder, self._translator, self._budget()).apply_to(node, self._shared)
            case "minProperties" if value > 1 and _may_repeat_keys(node, value):
                raise UnenforceableError("cannot count keys that are not listed, since they may repeat")
            case "minLength" | "minItems" | "minProperties":
                node[keyword] = int(value)
            case "maxLength" | "maxItems" | "maxProperties":
                node[keyword] = min(int(value), _LARGEST_COUNT)
            case _:
                node[keyword] = value

    def _each(self, schemas: list[Any], path: Path, tags: frozenset[str] = frozenset()) -> list[Any]:
        return [self._rewrite(one, (*path, index), tags) for index, one in enumerate(schemas)]

    def _budget(self) -> Budget:
        """For one keyword, which may not leave the others with nothing."""
        return Budget(self._step_count // 2, within=self._steps)

    def _refer(self, reference: str, node: Rewritten, tags: frozenset[str]) -> None:
        target, path = self._references.target(reference)
        if not isinstance(target, dict | bool):
            raise UnenforceableError("points at nothing in this schema")
        if target is False or (target is not True and not self._finder.own_types(target)):
            node["type"] = []  # llguidance refuses a definition that allows nothing, even if it is optional
            return
        if (path, tags) not in self._names:  # definitions may lie inside each other, or be needed with tags
            if self._room < 0:
                raise OverBudgetError
            self._room -= len(json.dumps(target))
            self._names[path, tags] = name = self._define(True)
            self._due.append((name, target, path, tags))
        node["$ref"] = reference_to(self._names[path, tags])

    def _define(self, schema: Any) -> str:
        self.definitions[name := str(len(self.definitions))] = schema
        return name

    def _shared(self, schema: Any) -> Any:
        """A schema that is as short to repeat as a reference."""
        return {"$ref": reference_to(self._define(schema))} if isinstance(schema, dict) else schema

    def _choose(self, keyword: str, schema: Json, node: Rewritten, tags: frozenset[str]) -> None:
        path = (*node.path, keyword)
        try:
            union = Union(schema, keyword, self._finder, self._budget())
            tags |= set() if union.tag is None else {union.tag}
            is_exact = keyword == "anyOf" or union.is_exclusive()
        except OverBudgetError:
            is_exact = keyword == "anyOf"
        if not is_exact:
            self.gaps[path] = "has branches that cannot be told apart by type, value or required key"
        branches = self._each(schema[keyword], path, tags)
        if "anyOf" in node:
            node.setdefault("allOf", []).append({"anyOf": branches})
        else:
            node["anyOf"] = branches

    def _close(self, keyword: str, schema: Json, node: Rewritten) -> None:
        """Enforces `unevaluatedProperties` beside other schemas, if the keys that they list are certain."""
        cases = self._finder.cases(schema, self._budget())
        if keyword == "unevaluatedItems" or len(cases) != 1 or schema[keyword] is not False:
            raise UnenforceableError("is not supported beside alternatives")
        nodes = cases[0].nodes
        if any(word in one for one in nodes for word in ("patternProperties", "if", "dependentSchemas")):
            raise UnenforceableError("is not supported beside patterns or conditions")
        if not any("additionalProperties" in one for one in nodes):
            keys = [key for one in nodes for key in named(one, "properties")]
            self._steps.spend(len(keys))
            node["properties"] = dict.fromkeys(keys, True) | node.get("properties", {})
            node["additionalProperties"] = False

    def _match_keys(self, schema: Json, node: Rewritten) -> None:
        given, path = schema["patternProperties"], (*node.path, "patternProperties")
        patterns = {f"^{self._translator.intersection(one)}$": one for one in given}
        if len(patterns) < len(given):
            raise UnenforceableError("has patterns that can match the same key")
        node["patternProperties"] = {
            key: self._rewrite(given[one], (*path, one)) for key, one in patterns.items()
        }
        # pydantic writes a dict whose keys have a pattern so, and then refuses any other key.
        if given and "allOf" not in node.path[-2:] and set(asserted_by(schema)) <= _OF_A_DICT:
            node["additionalProperties"] = False

    def _for_other_keys(self, keyword: str, schema: Json, node: Rewritten) -> Any:
        """Their schema. If the patterns are not enforced, any key may be one that a pattern was for."""
        others = self._rewrite(schema[keyword], (*node.path, keyword))
        lost = {} if "patternProperties" in node else named(schema, "patternProperties")
        options = [self._rewrite(one, (*node.path, "patternProperties", key)) for key, one in lost.items()]
        return {"anyOf": [others, *options]} if options else others


def _add_patterns(node: Json, expressions: list[str]) -> None:
    for one in expressions:
        if "pattern" in node:
            node.setdefault("allOf", []).append({"pattern": f"^{one}$"})
        else:
            node["pattern"] = f"^{one}$"


def _may_repeat_keys(node: Json, count: int) -> bool:
    is_open = node.get("additionalProperties") is not False or bool(node.get("patternProperties"))
    return is_open and count > len(set(node.get("required", ())))


def _put_in_order(node: Json, schema: Json) -> None:
    """Keeps other schemas before or after the properties, as they were. llguidance orders keys by that."""
    if node.keys() & COMPOSING and "properties" in schema:
        before = set(takewhile(lambda keyword: keyword != "properties", schema))
        before |= {"anyOf"} if "oneOf" in before else set()
        own = [one for one in node if one not in COMPOSING]
        for keyword in (*own, *sorted(node.keys() & COMPOSING - before)):
            node[keyword] = node.pop(keyword)
