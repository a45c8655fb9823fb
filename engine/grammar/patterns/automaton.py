"""A deterministic automaton for a regular expression, with any look-around in it worked out."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from saltgate.engine.grammar.patterns.nodes import (
    ANYTHING,
    END,
    LAST_CODE_POINT,
    Chars,
    Choice,
    Concat,
    Look,
    Node,
    PatternError,
    Ranges,
    Repeat,
    concat,
    has_assertions,
    merged,
)
from saltgate.engine.text.budget import Budget


class Automaton(NamedTuple):
    """`moves[state][n]` is the state after any character of `alphabet[n]`. The first state is the start."""

    alphabet: list[Ranges]
    moves: list[list[int]]
    accepts: list[bool]


class _Take(NamedTuple):
    chars: Chars
    then: int


class _Fork(NamedTuple):
    targets: list[int]


class _Assert(NamedTuple):
    look: Look
    then: int


class _Thread(NamedTuple):
    """A place in the program, with the look-aheads that it has passed and that are not decided yet."""

    at: int
    pending: "frozenset[_Pending]" = frozenset()


_Threads = frozenset[_Thread]
_Pending = tuple[bool, _Threads]  # whether the look-ahead is negated, and the threads of its body
_State = tuple[_Threads, tuple[_Threads, ...]]  # the threads of the whole, and of each look-behind

_DONE = _Thread(0)
_MATCHED = frozenset({_DONE})
_END_OF_TEXT = -1


class Program:
    """Runs a node that must match a whole text, on all its paths at once. Raises `OverBudgetError`."""

    def __init__(self, node: Node, budget: Budget) -> None:
        self._budget = budget
        self._code: list[_Take | _Fork | _Assert | None] = [None]
        self._ahead: dict[Look, _Threads] = {}
        self._behind: dict[Look, _Threads] = {}
        self._end = self._compile(END, _DONE.at)
        self._start: _State = self._entry(node, self._end), tuple(self._behind.values())

    def matches(self, text: str) -> bool:
        state = self._start
        for character in text:
            [state] = self._after(state, [ord(character)])
        return self._after(state, [_END_OF_TEXT])[0][0] == _MATCHED

    def automaton(self) -> Automaton:
        alphabet = self._alphabet()
        codes = [_END_OF_TEXT, *(ranges[0][0] for ranges in alphabet)]
        states, numbers, moves, accepts = [self._start], {self._start: 0}, [], []
        for state in states:
            at_end, *following = self._after(state, codes)
            for one in following:
                if numbers.setdefault(one, len(states)) == len(states):
                    states.append(one)
            moves.append([numbers[one] for one in following])
            accepts.append(at_end[0] == _MATCHED)
        return Automaton(alphabet, moves, accepts)

    def _entry(self, node: Node, then: int) -> _Threads:
        return frozenset({_Thread(self._compile(node, then))})

    def _compile(self, node: Node, then: int) -> int:
        """Adds instructions that match `node` and go on at `then`. Returns the place of the first."""
        self._budget.spend()
        match node:
            case Chars():
                return self._add(_Take(node, then))
            case Concat(items):
                for item in reversed(items):
                    then = self._compile(item, then)
                return then
            case Choice(options):
                return self._add(_Fork([self._compile(one, then) for one in options]))
            case Repeat() if node is ANYTHING and then == self._end:  # so the other threads can be dropped
                return _DONE.at
            case Repeat(item, least, most):
                start = self._add(loop := _Fork([then]))
                if most is None:
                    loop.targets.append(self._compile(item, start))
                for _ in range((most or least) - least):
                    start = self._add(_Fork([then, self._compile(item, start)]))
                for _ in range(least):
                    start = self._compile(item, start)
                return start
            case Look(body, is_ahead):
                if is_ahead and node not in self._ahead:
                    self._ahead[node] = self._entry(body, _DONE.at)
                elif not is_ahead and node not in self._behind:
                    if has_assertions(body):
                        raise PatternError("has an assertion inside a look-behind")
                    self._behind[node] = self._entry(concat(ANYTHING, body), self._end)
                return self._add(_Assert(node, then))
        raise PatternError("has a Unicode class together with look-around or another constraint")

    def _add(self, instruction: _Take | _Fork | _Assert) -> int:
        self._code.append(instruction)
        return len(self._code) - 1

    def _alphabet(self) -> list[Ranges]:
        """The characters, in groups that no instruction tells apart."""
        classes = {one.chars.ranges for one in self._code if isinstance(one, _Take)}
        edges = {edge for ranges in classes for first, last in ranges for edge in (first, last + 1)}
        cuts = sorted(edges | {0, LAST_CODE_POINT + 1})
        self._budget.spend(len(cuts) * len(classes))
        groups = defaultdict(list)
        for first, after in pairwise(cuts):
            groups[tuple(_has(ranges, first) for ranges in classes)].append((first, after - 1))
        return [merged(group) for group in groups.values()]

    def _after(self, state: _State, codes: list[int]) -> list[_State]:
        threads, behind = state
        ending_here = (self._step(one, _END_OF_TEXT, set()) == _MATCHED for one in behind)
        found = {look for look, ends in zip(self._behind, ending_here, strict=True) if ends}
        return [
            (self._step(threads, code, found), tuple(self._step(one, code, found) for one in behind))
            for code in codes
        ]

    def _step(self, threads: _Threads, code: int, found_behind: set[Look]) -> _Threads:
        """The threads after one more character. One that is done stays so, whatever follows."""
        self._budget.spend()
        due, seen, after = [], set(), set()
        for at, earlier in threads:
            if (undecided := self._undecided(earlier, code, found_behind)) is not None:
                due.append(_Thread(at, undecided))
        while due:
            self._budget.spend()
            if (thread := due.pop()) in seen:
                continue
            seen.add(thread)
            pending = thread.pending
            match self._code[thread.at]:
                case None:
                    after.add(thread)
                case _Take(chars, then) if _has(chars.ranges, code):
                    after.add(_Thread(then, pending))
                case _Fork(targets):
                    due += (_Thread(target, pending) for target in targets)
                case _Assert(look, then) if look.is_ahead:
                    more = self._undecided([(look.is_negated, self._ahead[look])], code, found_behind)
                    due += [] if more is None else [_Thread(then, pending | more)]
                case _Assert(look, then) if (look in found_behind) != look.is_negated:
                    due.append(_Thread(then, pending))
        return _MATCHED if _DONE in after else frozenset(after)

    def _undecided(
        self, looks: Iterable[_Pending], code: int, found_behind: set[Look]
    ) -> frozenset[_Pending] | None:
        """The look-aheads that are still open after a character, or `None` if one has failed."""
        pending = set()
        for is_negated, before in looks:
            if (threads := self._step(before, code, found_behind)) and threads != _MATCHED:
                pending.add((is_negated, threads))
            elif bool(threads) == is_negated:
                return None
        return frozenset(pending)


def _has(ranges: Ranges, code: int) -> bool:
    index = bisect_left(ranges, (code + 1,))
    return index > 0 and code <= ranges[index - 1][1]
