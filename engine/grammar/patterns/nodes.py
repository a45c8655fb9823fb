"""A regular expression as a tree, and the way to write one that has no assertions."""

from collections.abc import Iterable
from dataclasses import dataclass

LAST_CODE_POINT = 0x10FFFF

Ranges = tuple[tuple[int, int], ...]
"""Code points, from the first of each pair to the second."""


class PatternError(ValueError):
    """A pattern cannot be translated. The message is a predicate, such as "has a back-reference"."""


@dataclass(frozen=True, eq=False)
class Chars:
    """One character. The ranges are in order, with gaps between them."""

    ranges: Ranges


@dataclass(frozen=True, eq=False)
class UnicodeClass:
    """One character, of a class that takes the compiler's Unicode tables to expand."""

    text: str


@dataclass(frozen=True, eq=False)
class Concat:
    items: "tuple[Node, ...]"


@dataclass(frozen=True, eq=False)
class Choice:
    options: "tuple[Node, ...]"


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Look:
    """Look-around. Anchors and word boundaries are cases of it."""

    body: "Node"
    is_ahead: bool
    is_negated: bool


Node = Chars | UnicodeClass | Concat | Choice | Repeat | Look

EMPTY = Concat(())
ANY_CHAR = Chars(((0, LAST_CODE_POINT),))
ANYTHING = Repeat(ANY_CHAR, 0, None)
START = Look(ANY_CHAR, is_ahead=False, is_negated=True)
END = Look(ANY_CHAR, is_ahead=True, is_negated=True)


def concat(*nodes: Node) -> Node:
    items = tuple(item for node in nodes for item in (node.items if isinstance(node, Concat) else [node]))
    return items[0] if len(items) == 1 else Concat(items)


def choice(*options: Node) -> Node:
    return options[0] if len(options) == 1 else Choice(options)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(last, result[-1][1])
        else:
            result.append((first, last))
    return tuple(result)


def complement(ranges: Ranges) -> Ranges:
    firsts, lasts = (
        [0, *(last + 1 for _, last in ranges)],
        [*(first - 1 for first, _ in ranges), LAST_CODE_POINT],
    )
    return tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def has_assertions(node: Node) -> bool:
    match node:
        case Concat(children) | Choice(children):
            return any(map(has_assertions, children))
        case Repeat(item):
            return has_assertions(item)
    return isinstance(node, Look)


def written(node: Node) -> str:
    """`node` as text that may stand in a concatenation. No character in it means anything to Lark."""
    match node:
        case Chars(ranges):
            return _written_class(ranges)
        case UnicodeClass(text):
            return text
        case Concat(items):
            return "".join(map(written, items))
        case Choice(options):
            return f"(?:{'|'.join(map(written, options))})"
        case Repeat(item, least, most):
            text = f"(?:{written(item)})" if isinstance(item, Concat | Repeat) else written(item)
            return f"{text}{{{least},{'' if most is None else most}}}"
    raise AssertionError(node)


def written_members(ranges: Ranges) -> str:
    """The inside of a class. It leaves out surrogates, which are not characters."""
    pairs = [
        (0xE000 if 0xD800 <= low < 0xE000 else low, 0xD7FF if 0xD800 <= high < 0xE000 else high)
        for low, high in ranges
    ]
    return "".join(
        _char(low) + (f"-{_char(high)}" if low < high else "") for low, high in pairs if low <= high
    )


def _written_class(ranges: Ranges) -> str:
    if not (members := written_members(ranges)):
        return f"[^{written_members(ANY_CHAR.ranges)}]"
    if ranges[-1][1] == LAST_CODE_POINT:
        return f"[^{others}]" if (others := written_members(complement(ranges))) else "(?s:.)"
    return members if ranges[0][0] == ranges[-1][1] else f"[{members}]"


def _char(code: int) -> str:
    if code > 0x7F:
        return f"\\x{{{code:x}}}"
    return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
