"""From a caller's pattern to expressions without assertions, which a whole text must match."""

from functools import cache

from saltgate.engine.grammar.patterns.automaton import Program
from saltgate.engine.grammar.patterns.elimination import expression_for
from saltgate.engine.grammar.patterns.nodes import (
    ANYTHING,
    EMPTY,
    END,
    START,
    Choice,
    Concat,
    Look,
    Node,
    choice,
    concat,
    has_assertions,
    written,
)
from saltgate.engine.grammar.patterns.parser import parse
from saltgate.engine.text.budget import Budget, OverBudgetError

_MOST_READ, _MOST_WRITTEN = 100_000, 2_000_000  # characters
_MOST_STEPS, _MOST_STEPS_EACH = 500_000, 100_000
_FIRST, _LAST = 0, -1


class Translator:
    """Translates one request's patterns, within one budget. Raises `PatternError` and `OverBudgetError`.

    A pattern matches anywhere in a text, as in a schema, unless it is anchored.
    """

    def __init__(self) -> None:
        self._reading, self._writing, self._steps = map(Budget, (_MOST_READ, _MOST_WRITTEN, _MOST_STEPS))
        self._tree = cache(self._read)
        self._plain = cache(self._without_assertions)
        self._parts = cache(self._split)
        self._together = cache(self._join)
        self._program = cache(lambda pattern: Program(self._tree(pattern, ANYTHING), self._steps))

    def conjuncts(self, pattern: str, *, is_anchored: bool = False) -> list[str]:
        """Expressions that all match just the texts that `pattern` does."""
        return [
            self._write(one) for one in self._parts(self._tree(pattern, EMPTY if is_anchored else ANYTHING))
        ]

    def intersection(self, *patterns: str) -> str:
        """One expression for the texts that all the patterns match."""
        return self._write(self._together(*patterns))

    def matches(self, pattern: str, text: str) -> bool:
        return self._program(pattern).matches(text)

    def _read(self, pattern: str, padding: Node) -> Node:
        self._reading.spend(len(pattern))
        return _padded(_padded(parse(pattern), _LAST, padding), _FIRST, padding)

    def _split(self, node: Node) -> list[Node]:
        """Takes off the leading look-aheads, since their automata are far smaller apart than together."""
        items, parts = list(reversed(node.items)) if isinstance(node, Concat) else [node], []
        while items and isinstance(look := items[-1], Look) and look.is_ahead:
            items.pop()
            if look.is_negated:
                parts.append(concat(look, ANYTHING))
            else:
                parts += self._split(_padded(_padded(look.body, _LAST, ANYTHING), _FIRST, EMPTY))
        return [concat(*reversed(items)), *parts]

    def _join(self, *patterns: str) -> Node:
        *others, last = [self._tree(one, ANYTHING) for one in patterns] or [ANYTHING]
        return concat(*(Look(concat(one, END), is_ahead=True, is_negated=False) for one in others), last)

    def _write(self, node: Node) -> str:
        if (text := self._plain(node)) is None:
            raise OverBudgetError
        self._writing.spend(len(text))
        return text

    def _without_assertions(self, node: Node) -> str | None:
        if not has_assertions(node):
            return written(node)
        budget = Budget(_MOST_STEPS_EACH, within=self._steps)
        try:
            return expression_for(Program(node, budget).automaton(), budget)
        except OverBudgetError:
            return None  # which is cached, so that a pattern that is used often fails only once


def _padded(node: Node, edge: int, padding: Node) -> Node:
    """`node` with `padding` at one edge, except on paths that have an anchor there. Those lose the anchor."""
    if not _has_anchor(node, edge):
        return concat(padding, node) if edge == _FIRST else concat(node, padding)
    if isinstance(node, Choice):
        return choice(*(_padded(one, edge, padding) for one in node.options))
    items = list(node.items) if isinstance(node, Concat) else []
    if items:
        items[edge] = _padded(items[edge], edge, padding)
    return concat(*items)


def _has_anchor(node: Node, edge: int) -> bool:
    if isinstance(node, Choice):
        return any(_has_anchor(one, edge) for one in node.options)
    if isinstance(node, Concat):
        return bool(node.items) and _has_anchor(node.items[edge], edge)
    return node is (START if edge == _FIRST else END)
