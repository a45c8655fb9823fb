"""Numbers in a schema. llguidance reads them as doubles, and makes 64-bit integers of bounds."""

import math
from typing import TypeGuard

from saltgate.engine.text.chat import Json

_EXACT_UP_TO = 2**53
_FARTHEST_BOUND = 9 * 10**18
_EXCLUSIVE_GAP = 1e-12


def narrow_bounds(node: Json) -> None:
    """Narrows numeric bounds, which is always safe. A number too near an exclusive bound is read as it."""
    for name in ("minimum", "maximum"):  # draft 4 has a flag beside the bound
        exclusive = f"exclusive{name.title()}"
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and name in node:
            node[exclusive] = node.pop(name)
    bounds = [node.get(name) for name in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")]
    ends = [float(max(-1e300, min(bound, 1e300))) for bound in bounds if is_number(bound)]
    room = (max(ends) - min(ends) if ends else 0) or math.inf
    for name, inward in (("minimum", 1), ("maximum", -1)):
        exclusive = f"exclusive{name.title()}"
        limits = [_inside(node[name], inward, 0)] if is_number(node.get(name)) else []
        if is_number(bound := node.get(exclusive)) and node.get("type") != "integer":
            gap = min(_EXCLUSIVE_GAP * max(1, min(abs(bound), _FARTHEST_BOUND)), room / 4)
            limits.append(_inside(node.pop(exclusive), inward, gap))
        elif is_number(bound):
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


def has_inexact_number(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_UP_TO


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
