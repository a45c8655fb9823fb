"""Turns an automaton back into a regular expression, by eliminating its states one at a time."""

from collections import defaultdict

from saltgate.engine.grammar.patterns.automaton import Automaton
from saltgate.engine.grammar.patterns.nodes import Chars, merged, written
from saltgate.engine.text.budget import Budget

_BEFORE, _AFTER = -1, -2  # the two states that remain
_CHARACTERS_IN_A_STEP = 32


def expression_for(automaton: Automaton, budget: Budget) -> str:
    """Raises `OverBudgetError`, since the result can be exponentially longer than the automaton."""
    graph = _Graph(budget)
    classes = _equivalent_states(automaton, budget)
    graph.link(_BEFORE, classes[0], "")
    states = {one: state for state, one in enumerate(classes)}
    for source, state in states.items():
        ranges = defaultdict[int, list[tuple[int, int]]](list)
        for letter, target in zip(automaton.alphabet, automaton.moves[state], strict=True):
            ranges[classes[target]] += letter
        for target, pairs in ranges.items():
            graph.link(source, target, written(Chars(merged(pairs))))
        if automaton.accepts[state]:
            graph.link(source, _AFTER, "")
    while states:
        budget.spend(len(states) // 4)
        graph.eliminate(cheapest := min(states, key=graph.growth_without))
        del states[cheapest]
    return graph.leaving[_BEFORE].get(_AFTER, written(Chars(())))


def _equivalent_states(automaton: Automaton, budget: Budget) -> list[int]:
    """A number for each state, which those share that accept the same texts (Moore's algorithm)."""
    classes, count = list(map(int, automaton.accepts)), 0
    while count < (count := len(set(classes))):
        budget.spend(len(classes) // 2)
        numbers: dict[tuple[int, ...], int] = {}
        classes = [
            numbers.setdefault((own, *map(classes.__getitem__, row)), len(numbers))
            for own, row in zip(classes, automaton.moves, strict=True)
        ]
    return classes


class _Graph:
    """States, and the expression that leads from one to another."""

    def __init__(self, budget: Budget) -> None:
        self.leaving = defaultdict[int, dict[int, str]](dict)
        self._entering = defaultdict[int, dict[int, str]](dict)
        self._budget = budget

    def link(self, source: int, target: int, text: str) -> None:
        if (other := self.leaving[source].get(target)) is not None:
            text = f"(?:{other}|{text})"
        self._budget.spend(1 + len(text) // _CHARACTERS_IN_A_STEP)
        self.leaving[source][target] = self._entering[target][source] = text

    def growth_without(self, state: int) -> int:
        """About how many more characters the links would have, as each one in is joined to each one out."""
        ins, outs = self._entering[state].values(), self.leaving[state].values()
        return sum(map(len, ins)) * (len(outs) - 1) + sum(map(len, outs)) * (len(ins) - 1)

    def eliminate(self, state: int) -> None:
        ins, outs = self._entering.pop(state, {}), self.leaving.pop(state, {})
        ins.pop(state, None)
        loop = f"(?:{outs.pop(state)})*" if state in outs else ""
        for target in outs:
            del self._entering[target][state]
        for source, before in ins.items():
            del self.leaving[source][state]
            for target, after in outs.items():
                self.link(source, target, before + loop + after)
