"""Rewrites a caller's schema where llguidance would let an invalid value through, or refuse a sound one."""

import math
from typing import Any, TypeGuard

from saltgate.engine.text.chat import Json
from saltgate.engine.text.parameters import resolved
from saltgate.engine.text.strings import ENFORCED_FORMATS

_HAVE_A_SCHEMA = {
    "items",
    "additionalItems",
    "additionalProperties",
    "prefixItems",
    "allOf",
    "anyOf",
    "oneOf",
}
_HAVE_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
ANY_NAME: tuple[object, ...] = True, {}, {"type": "string"}

# llguidance reads numbers as doubles, and makes 64-bit integers of bounds.
_EXACT_UP_TO = 2**53
_FARTHEST_BOUND = 9 * 10**18
_EXCLUSIVE_GAP = 1e-12


class SchemaRewriter:
    """Rewrites schemas, and notes as `problem` the first thing in them that cannot be enforced."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._referring: list[Json] = []

    def rewrite_part(self, part: Json, root: Json) -> Json:
        """Makes a part of `root` stand alone, with a copy of all that it refers to."""
        self._referring = []
        alone, names, copies = self.rewrite(part), dict[str, str](), {}
        while self._referring:
            node = self._referring.pop()
            if (reference := node["$ref"]) not in names:
                name = names[reference] = str(len(names))
                if (target := resolved(reference, root)) is not None:  # or else the compiler refuses it
                    copies[name] = self.rewrite(target)
            node["$ref"] = f"#/$defs/{names[reference]}" if names[reference] in copies else reference
        return {**alone, "$defs": copies} if copies else dict(alone)

    def rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.rewrite(one) for one in schema]
        if not isinstance(schema, dict):
            return schema
        node = dict(schema)
        for keyword in node.keys() & _HAVE_A_SCHEMA:
            node[keyword] = self.rewrite(node[keyword])
        for keyword in node.keys() & _HAVE_NAMED_SCHEMAS:
            if isinstance(node[keyword], dict):
                node[keyword] = {name: self.rewrite(one) for name, one in node[keyword].items()}
        if isinstance(node.get("format"), str) and node["format"] not in ENFORCED_FORMATS:
            del node["format"]  # the standard makes it a hint
        if node.get("propertyNames") in ANY_NAME:
            del node["propertyNames"]
        if isinstance(node.get("$ref"), str):
            self._referring.append(node)
        _narrow_bounds(node)
        self.problem = self.problem or _problem_in(node)
        return node


def _narrow_bounds(node: Json) -> None:
    """Narrows numeric bounds, which is always safe. A number too near an exclusive bound is read as it."""
    bounds = [node.get(name) for name in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")]
    ends = [float(max(-1e300, min(bound, 1e300))) for bound in bounds if _is_number(bound)]
    room = (max(ends) - min(ends) if ends else 0) or math.inf
    for name, inward in (("minimum", 1), ("maximum", -1)):
        exclusive = f"exclusive{name.title()}"
        limits = [_inside(node[name], inward, 0)] if _is_number(node.get(name)) else []
        if _is_number(bound := node.get(exclusive)) and node.get("type") != "integer":
            gap = min(_EXCLUSIVE_GAP * max(1, min(abs(bound), _FARTHEST_BOUND)), room / 4)
            limits.append(_inside(node.pop(exclusive), inward, gap))
        elif _is_number(bound):
            node[exclusive] = _inside(bound, inward, 0)
        if limits:
            node[name] = max(limits) if inward > 0 else min(limits)


def _inside(bound: float, inward: int, gap: float) -> float:
    if abs(bound) > _FARTHEST_BOUND:
        return -inward * _FARTHEST_BOUND if bound * inward < 0 else bound
    if gap or abs(bound) > _EXACT_UP_TO:
        moved = bound + inward * gap
        return math.nextafter(moved, inward * math.inf) if abs(bound) > _EXACT_UP_TO else moved
    return bound


def _problem_in(node: Json) -> str | None:
    if _has_inexact_number([node.get("const"), node.get("enum")]):
        return "a whole number past 2^53 in 'enum' or 'const' would be rounded; make it a string"
    least, required = node.get("minProperties"), node.get("required")
    is_open = node.get("additionalProperties") is not False or node.get("patternProperties")
    if is_open and _is_number(least) and least > max(1, len(required) if isinstance(required, list) else 0):
        return "'minProperties' cannot count keys that the schema does not list, since they may repeat"
    return None


def _has_inexact_number(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_UP_TO


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
